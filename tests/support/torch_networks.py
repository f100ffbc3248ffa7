"""The networks of validator/demo/networks.py as PyTorch exports them, and three whole ones from transformers.

Usage: python -m tests.support.torch_networks OUT_DIR NAME.PRECISION...
"""

import sys
from pathlib import Path

import torch
from torch import nn


class EncoderBlock(nn.Module):
    """A SegFormer stage-2 block, cut after its depthwise convolution. No part of it fails on its own."""

    def __init__(self, width=128, side=64, heads=2, stride=4):
        super().__init__()
        self.width, self.side, self.heads = width, side, heads
        self.norm_in, self.norm_keys, self.norm_out = (nn.LayerNorm(width) for _ in range(3))
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.shrink = nn.Conv2d(width, width, stride, stride)
        self.widen = nn.Linear(width, 4 * width)
        self.depthwise = nn.Conv2d(4 * width, 4 * width, 3, 1, 1, groups=4 * width)

    def by_head(self, tokens):
        return tokens.view(tokens.shape[0], -1, self.heads, self.width // self.heads).permute(0, 2, 1, 3)

    def forward(self, x):
        batch, width, side = x.shape[0], self.width, self.side
        tokens = self.norm_in(x)
        queries = self.by_head(self.query(tokens))
        coarse = self.shrink(tokens.permute(0, 2, 1).reshape(batch, width, side, side))
        coarse = self.norm_keys(coarse.reshape(batch, width, -1).permute(0, 2, 1))
        scores = queries @ self.by_head(self.key(coarse)).transpose(-1, -2) / (width // self.heads) ** 0.5
        attended = scores.softmax(-1) @ self.by_head(self.value(coarse))
        x = x + self.merge(attended.permute(0, 2, 1, 3).contiguous().view(batch, -1, width))
        return self.depthwise(self.widen(self.norm_out(x)).transpose(1, 2).view(batch, 4 * width, side, side))


class WindowAttention(nn.Module):
    """Attention whose joint projection reads a 4-D tensor. Flattening the window first avoids the fault."""

    def __init__(self, width=256, heads=8):
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, rows, columns, width = x.shape
        parts = self.project(x).reshape(batch, rows * columns, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        grid = attended.reshape(batch, self.heads, rows, columns, -1).permute(0, 2, 3, 1, 4)
        return self.merge(grid.reshape(batch, rows, columns, width))


def perceptron():
    return nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 64))


class SegFormer(nn.Module):
    """b0, which is the configuration's default, with seeded weights and the 19 classes of Cityscapes."""

    def __init__(self):
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        super().__init__()
        self.network = SegformerForSemanticSegmentation(SegformerConfig(num_labels=19))

    def forward(self, x):
        return self.network(pixel_values=x).logits


class ResNet18(nn.Module):
    def __init__(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "num_labels": 1000}
        self.network = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))

    def forward(self, x):
        return self.network(pixel_values=x).logits


class MiniLM(nn.Module):
    """A BERT of the size of MiniLM-L6, with seeded weights."""

    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        self.network = BertModel(BertConfig(attn_implementation="eager", **sizes), add_pooling_layer=False)

    def forward(self, input_ids, attention_mask, token_type_ids):
        # Not through BertModel's own forward, whose making of masks differs by release and does not always trace.
        positions = torch.arange(input_ids.shape[1])[None]
        tokens = self.network.embeddings(input_ids=input_ids, token_type_ids=token_type_ids, position_ids=positions)
        mask = (1 - attention_mask[:, None, None, :].to(tokens.dtype)) * -1e4
        return self.network.encoder(tokens, attention_mask=mask)[0]


TOKENS = ("input_ids", "attention_mask", "token_type_ids")
NETWORKS = {
    "encoder_block": (EncoderBlock, (4096, 128)),
    "window_attention": (WindowAttention, (24, 24, 256)),
    "perceptron": (perceptron, (512,)),
    "segformer": (SegFormer, (3, 512, 512)),
    "resnet18": (ResNet18, (3, 224, 224)),
    "minilm": (MiniLM, TOKENS),
}


def export(folder, stem):
    name, precision = stem.split(".")
    make, shape = NETWORKS[name]
    dtype = {"fp32": torch.float32, "fp16": torch.float16}[precision]
    torch.manual_seed(0)
    network = make().eval().to(dtype)
    if shape is TOKENS:
        inputs, variable = {key: torch.ones(2, 16, dtype=torch.int64) for key in TOKENS}, {0: "batch", 1: "length"}
    else:
        inputs, variable = {"x": torch.randn(2, *shape).to(dtype)}, {0: "batch"}
    axes = dict.fromkeys([*inputs, "y"], variable)
    names = {"input_names": list(inputs), "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(network, (*inputs.values(),), folder / f"{stem}.onnx", dynamo=False, opset_version=19, **names)


if __name__ == "__main__":
    for stem in sys.argv[2:]:
        export(Path(sys.argv[1]), stem)
