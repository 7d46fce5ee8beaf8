"""The same networks in PyTorch, each with a support set."""

import torch
from torch import nn
from torch.nn import functional
from workloads import HEADS, METRIC, RANK, WAYS, WORDS


def conv4(w):
    model = nn.Sequential()
    for block in range(4):
        inputs = w.filters if block else w.channels
        model.append(nn.Conv2d(inputs, w.filters, 3, stride=1 if w.pooled else 2, padding=1, bias=False))
        model.append(nn.BatchNorm2d(w.filters, track_running_stats=False))
        model.extend([nn.MaxPool2d(2), nn.ReLU()] if w.pooled else [nn.ReLU()])  # pooling first is faster
    model.extend([nn.Flatten()] if w.pooled else [nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    features = w.filters * ((w.size // 16) ** 2 if w.pooled else 1)
    return model if w.method in METRIC else model.append(nn.Linear(features, w.ways))


class LowRank(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down, self.up = (
            nn.Parameter(torch.randn(inputs, RANK) / inputs**0.5),
            nn.Parameter(torch.zeros(RANK, outputs)),
        )

    def forward(self, x):
        return super().forward(x) + x @ self.down @ self.up


class Block(nn.Module):
    def __init__(self, width, dense):
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), dense(width, 4 * width), nn.GELU(), dense(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # the fused kernels have no second derivative
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Sine(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


class LastState(nn.LSTM):
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):  # which has no second derivative
            return super().forward(x)[0][:, -1]


class Residual(nn.Module):
    def __init__(self, inputs, filters):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(), nn.Conv2d(inputs, filters, 1)
        for channels in (inputs, filters, filters):
            norm = nn.BatchNorm2d(filters, track_running_stats=False)
            self.body.extend([nn.Conv2d(channels, filters, 3, padding=1), norm, nn.LeakyReLU(0.1)])

    def forward(self, x):
        return functional.max_pool2d(self.body(x) + self.shortcut(x), 2)


def network(w):
    """The model, its loss, and the inputs and labels of every task."""
    rows = (w.tasks, w.examples)
    tokens, classes = torch.randint(WORDS, (*rows, w.length)), torch.randint(WAYS, rows)
    if w.kind in ("transformer", "lora"):
        dense = LowRank if w.kind == "lora" else nn.Linear
        blocks = [Block(w.width, dense) for _ in range(w.layers)]
        model = nn.Sequential(nn.Embedding(WORDS, w.width), *blocks, nn.LayerNorm(w.width), dense(w.width, WORDS))
        for name, weight in model.named_parameters():
            weight.requires_grad_(w.kind != "lora" or name.endswith(("down", "up")))
        return model, lambda logits, y: functional.cross_entropy(logits.flatten(0, 1), y.flatten()), tokens, tokens
    if w.kind == "sine":
        model = nn.Sequential(*(Sine(w.width if i else 2, w.width) for i in range(w.layers)), nn.Linear(w.width, 3))
        return model, functional.mse_loss, torch.randn(*rows, 2), torch.randn(*rows, 3)
    if w.kind == "lstm":
        layers = nn.Embedding(WORDS, w.width), LastState(w.width, w.width, batch_first=True), nn.Linear(w.width, WAYS)
        return nn.Sequential(*layers), functional.cross_entropy, tokens, classes
    if w.kind == "resnet12":
        blocks = [Residual(w.width << (i - 1) if i else 3, w.width << i) for i in range(4)]
        model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * w.width, WAYS))
    else:
        model = nn.Sequential()
        for i in range(w.layers):
            conv = nn.Conv2d(i * w.width or 3, (i + 1) * w.width, 5, padding=2)
            model.extend([conv, nn.GroupNorm(4, conv.out_channels), nn.MaxPool2d(2), nn.ReLU()])
        model.extend([nn.Flatten(), nn.Linear(conv.out_channels * (w.length >> w.layers) ** 2, WAYS)])
    return model, functional.cross_entropy, torch.randn(*rows, 3, w.length, w.length), classes
