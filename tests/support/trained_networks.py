"""Trained networks from the Hugging Face hub as PyTorch exports them, float32 in and out, and real samples for them.

Usage: python -m tests.support.trained_networks OUT_DIR NAME.PRECISION [WAV...]
Writes model.onnx and samples.npz. Whisper's samples are the WAV files, of 16 kHz. PVT's weights are seeded.
"""

import sys
import wave
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import nn

HUB = {
    "detr": "facebook/detr-resnet-50",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "whisper": "openai/whisper-tiny",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "t5": "google-t5/t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
PHOTOS = ["astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "motorcycle_left.png", "rocket.jpg"]
"""They come with scikit-image."""
QUESTIONS = ["why does bread rise", "how do I mend a flat bicycle tyre", "what causes the tides?", "train to Lyon"]
PASSAGES = [
    "Yeast feeds on the sugars in dough and gives off carbon dioxide, which the gluten traps in small bubbles.",
    "Take the wheel off, lever out the inner tube, find the hole in a bowl of water, and glue a patch over it.",
    "The Moon pulls harder on the near side of the Earth than on the far side, so the sea bulges twice a day.",
    "Trains leave Paris for Lyon every hour from 6:00, and take two hours. A seat costs about 45 euros.",
    "Closed on Mondays.",
    "Our cat sleeps on the radiator all winter. In April she moves to the window sill, where she watches the "
    "pigeons, complains about them at length, and does nothing whatever to catch one.",
    "The invoice was paid twice; please refund the second payment.",
]


def photos(side):
    """Each one whole, and two squares of it."""
    rows = []
    for name in PHOTOS:
        photo = Image.open(files("skimage") / "data" / name).convert("RGB")
        corners = [ImageOps.fit(photo, (side, side), bleed=0.1, centering=(end, end)) for end in (0, 1)]
        rows += [photo.resize((side, side)), corners[0], ImageOps.mirror(corners[1])]
    pixels = (np.stack(rows) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)}


def speech(paths):
    clips = []
    for path in paths:
        with wave.open(path) as clip:
            clips.append(np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 2**15)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(HUB["whisper"])
    return dict(extract(clips, sampling_rate=16000, return_tensors="np"))


def tokens(name, *texts, keys=("input_ids", "attention_mask", "token_type_ids")):
    encoded = transformers.AutoTokenizer.from_pretrained(HUB[name])(*texts, padding=True, return_token_type_ids=True)
    return {key: np.array(encoded[key], np.int64) for key in keys}


class Served(nn.Module):
    """`answer` gives the outputs by name, from the network and its inputs by name."""

    def __init__(self, network, answer, names, dtype):
        super().__init__()
        self.network, self.answer, self.names, self.dtype = network.to(dtype), answer, names, dtype

    def forward(self, *inputs):
        narrow = [x.to(self.dtype) if x.is_floating_point() else x for x in inputs]
        return tuple(y.float() for y in self.answer(self.network, dict(zip(self.names, narrow, strict=True))).values())


def detr():
    def answer(network, inputs):
        found = network(**inputs)
        return {"logits": found.logits, "pred_boxes": found.pred_boxes}

    return transformers.DetrForObjectDetection.from_pretrained(HUB["detr"]), answer, photos(512)


def reranker():
    network = transformers.AutoModelForSequenceClassification.from_pretrained(HUB["reranker"])
    samples = tokens("reranker", [question for question in QUESTIONS for _ in PASSAGES], PASSAGES * len(QUESTIONS))
    return network, lambda network, inputs: {"logits": network(**inputs).logits}, samples


def hidden_states(network, inputs):
    return {"last_hidden_state": network(**inputs).last_hidden_state}


def whisper(*clips):
    return transformers.WhisperModel.from_pretrained(HUB["whisper"]).encoder, hidden_states, speech(clips)


def t5():
    samples = tokens("t5", QUESTIONS + PASSAGES, keys=("input_ids", "attention_mask"))
    return transformers.T5EncoderModel.from_pretrained(HUB["t5"]), hidden_states, samples


def classifier(name):
    import timm

    torch.manual_seed(0)
    network = timm.create_model(f"hf-hub:{HUB[name]}", pretrained=True) if name in HUB else timm.create_model(name)
    return network, lambda network, inputs: {"logits": network(inputs["pixel_values"])}, photos(224)


def minilm():
    def answer(network, inputs):
        states, mask = network(**inputs).last_hidden_state.float(), inputs["attention_mask"][..., None].float()
        return {"embedding": (states * mask).sum(1) / mask.sum(1).clamp(min=1e-9)}

    return transformers.AutoModel.from_pretrained(HUB["minilm"]), answer, tokens("minilm", QUESTIONS + PASSAGES)


def export(folder, stem, *clips):
    name, precision = stem.split(".")
    makers = {make.__name__: make for make in (detr, reranker, whisper, t5, minilm)}
    network, answer, samples = makers[name](*clips) if name in makers else classifier(name)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    if precision != "fp32" and isinstance(network, transformers.PreTrainedModel):
        network.set_attn_implementation("eager")  # The exporter gets the narrow types of fused attention wrong.
    # These rows are padded, so the trace cannot leave the mask out.
    rows = {key: torch.from_numpy(values[:2]) for key, values in samples.items()}
    with torch.no_grad():
        outputs = list(answer(network.eval(), rows))
        served, inputs = Served(network, answer, list(samples), dtype).eval(), tuple(rows.values())
        axes = dict.fromkeys(samples, {0: "batch", 1: "length"} if "input_ids" in samples else {0: "batch"})
        axes |= dict.fromkeys(outputs, axes["input_ids"] if name == "t5" else {0: "batch"})
        names = {"input_names": list(samples), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(served, inputs, folder / "model.onnx", dynamo=False, opset_version=19, **names)
    np.savez(folder / "samples.npz", **samples)


if __name__ == "__main__":
    export(Path(sys.argv[1]), *sys.argv[2:])
