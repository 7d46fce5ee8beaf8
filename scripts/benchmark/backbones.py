"""Compare each backbone with its makers' PyTorch model: features of real photographs, and time to embed.

--save records the times, and the makers' features that the tests compare with.
"""

import json
import time
from pathlib import Path

import click
import matplotlib.cbook
import numpy as np
from PIL import Image
from run import RESULTS, alone

NAMES = ("facebook/dinov2-small", "timm/resnet18.a1_in1k")
FEATURES = Path(__file__).parents[2] / "tests" / "makers_features.json"
COUNT = 32


def photographs():
    """Matplotlib's sample photograph: upright, cut wide with odd margins, and tiny."""
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    return [photo, photo.crop((0, 0, 512, 331)), photo.resize((32, 32))]


def milliseconds_each(embed_all):
    times = []
    for _ in range(4):
        began = time.perf_counter()
        embed_all()
        times.append(time.perf_counter() - began)
    return 1e3 * min(times[1:]) / COUNT


def makers(name):
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        embed = model.to(memory_format=torch.channels_last)
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        model, processor = transformers.AutoModel.from_pretrained(name), transformers.BitImageProcessorPil
        processor = processor.from_pretrained(name)
        embed = lambda x: model(x).pooler_output  # noqa: E731
        prepare = lambda photo: processor(photo, return_tensors="pt").pixel_values[0]  # noqa: E731
    features = embed(torch.stack([prepare(photo) for photo in photographs()])).numpy()
    x = torch.randn(COUNT, 3, 224, 224)
    return features, min(milliseconds_each(lambda n=n: [embed(part) for part in x.split(n)]) for n in (1, 4, 16))


def ours(name):
    import jax

    import metajax as mj

    mj.use_all_cores()
    backbone = mj.backbones.load(name)
    features = backbone.embed(np.asarray(photo) for photo in photographs())
    x = np.random.default_rng(0).integers(0, 256, (COUNT, 224, 224, 3), np.uint8)
    batches = np.split(x, COUNT // backbone.batch_size)
    return features, milliseconds_each(lambda: jax.block_until_ready([backbone.forward(batch) for batch in batches]))


@click.command(help=__doc__)
@click.option("--save", is_flag=True)
def main(save):
    results, features = {}, {}
    for name in NAMES:
        (expected, pytorch_ms), (found, ms) = alone(makers, name), alone(ours, name)
        results[name] = {"ms": ms, "pytorch_ms": pytorch_ms, "difference": float(np.abs(found - expected).max())}
        features[name] = expected.astype(float).round(5).tolist()
        click.echo(f"{name} {results[name]}")
    if save:
        RESULTS.with_name("backbones.json").write_text(json.dumps(results, indent=2) + "\n")
        FEATURES.write_text(json.dumps(features, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
