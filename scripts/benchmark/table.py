"""The benchmark's results as Markdown."""

import statistics


def speed_table(results):
    lines = [
        "| workload | metajax, ms | fastest PyTorch, ms | ratio | compile, s | memory, MB | PyTorch's, MB |",
        "|" + " --- |" * 7,
    ]
    ratios = {}
    for name, sides in results["workloads"].items():
        ours, (variant, peer) = (sides["metajax"], min(sides["pytorch"].items(), key=lambda item: item[1]["ms"]))
        ratios[name] = peer["ms"] / ours["ms"]
        lines.append(
            f"| {name} | {ours['ms']:.4g} | {peer['ms']:.4g} ({variant}) | **{ratios[name]:.2f}x** "
            f"| {ours['compile_seconds']:.1f} | {ours['megabytes']:.0f} | {peer['megabytes']:.0f} |"
        )
    if set(results["second_order"]) <= ratios.keys():
        mean = statistics.geometric_mean(ratios[name] for name in results["second_order"])
        lines.append(f"\nGeometric mean of the first four, which are second-order: **{mean:.2f}x**.")
    if overhead := results.get("overhead"):
        bare, whole = overhead["bare_ms"], overhead["train_ms"]
        lines.append(
            f"\nA whole step of `mj.train` on omniglot-5w1s, with sampling, Adam and logs, takes {whole:.1f} ms "
            f"on average, against {bare:.1f} ms for the bare meta-gradient ({whole / bare - 1:+.1%})."
        )
    return "\n".join([*lines, f"\nMeasured on {results['machine']}."])
