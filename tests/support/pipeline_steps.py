"""Runs inside Triton's Python backend: a tokenizer, a decoder of pictures, and steps that write text."""

import io
import json
import zlib

import numpy as np
import triton_python_backend_utils as pb
from PIL import Image


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.input, self.outputs = config["input"][0]["name"], [output["name"] for output in config["output"]]
        self.step, self.flaw = (config["parameters"][key]["string_value"] for key in ("step", "flaw"))

    def execute(self, requests):
        """Merged requests make one batch."""
        parts = [pb.get_input_tensor_by_name(request, self.input).as_numpy() for request in requests]
        rows = [row for part in parts for row in part]
        if self.flaw == "reverses the batch" or (self.flaw == "reverses merged requests" and parts[1:]):
            rows.reverse()
        ends = np.cumsum([len(part) for part in parts])[:-1]
        outputs = [np.split(values, ends) for values in getattr(self, self.step)(rows)]
        return [pb.InferenceResponse(list(map(pb.Tensor, self.outputs, own))) for own in zip(*outputs, strict=True)]

    def tokenize(self, rows):
        texts = [row[0].upper() if self.flaw == "has another vocabulary" else row[0] for row in rows]
        tokens = [[1 + zlib.crc32(word) % 255 for word in text.split()] for text in texts]
        padding = [[0] * (max(map(len, tokens)) - len(own)) for own in tokens]
        sides = (padding, tokens) if self.flaw == "pads on the left" else (tokens, padding)
        ids = np.array([first + second for first, second in zip(*sides, strict=True)], np.int64)
        return ids, (np.ones_like(ids) if self.flaw == "does not mask its padding" else ids > 0).astype(np.int64)

    def decode(self, rows):
        files = (row[0] if row.dtype == object else row.tobytes() for row in rows)
        pictures = [np.asarray(Image.open(io.BytesIO(file)).convert("L").resize((8, 8))) for file in files]
        return [np.stack(pictures).reshape(-1, 64).astype(np.float32) / 128 - 1]

    def label(self, rows):
        return [np.array([[f"class {row.argmax()}: {row.max():.6f}".encode()] for row in rows], object)]

    def shout(self, rows):
        return [np.array([[row[0] + b"!"] for row in rows], object)]
