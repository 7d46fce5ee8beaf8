"""The benchmark's results as Markdown."""

import statistics

from metajax.core.tabulate import as_markdown


def speed_table(results):
    memory = all("megabytes" in sides["metajax"] for sides in results["workloads"].values())
    columns = ["workload", "metajax, ms", "fastest PyTorch, ms", "ratio", "of the product rate", "first call, s"]
    columns += ["memory, MB", "PyTorch's, MB"] * memory
    lines, ratios = [columns], {}
    for name, sides in results["workloads"].items():
        ours, (variant, peer) = (sides["metajax"], min(sides["pytorch"].items(), key=lambda item: item[1]["ms"]))
        ratios[name] = peer["ms"] / ours["ms"]
        share = f"{1e3 * sides['flops'] / ours['ms'] / results['product_flops']:.0%}" if sides["flops"] else ""
        cells = [name, f"{ours['ms']:.4g}", f"{peer['ms']:.4g} ({variant})", f"{ratios[name]:.2f}x", share]
        megabytes = [f"{side['megabytes']:.0f}" for side in (ours, peer) if memory]
        lines.append([*cells, f"{ours['first_seconds']:.1f}", *megabytes])
    lines = [as_markdown(lines)]
    if set(results["second_order"]) <= ratios.keys():
        mean = statistics.geometric_mean(ratios[name] for name in results["second_order"])
        lines.append(f"\nGeometric mean of the first four, which are second-order: **{mean:.2f}x**.")
    if overhead := results.get("overhead"):
        bare, whole = overhead["bare_ms"], overhead["train_ms"]
        lines.append(
            f"\nA whole step of `mj.train` on omniglot-5w1s, with sampling, Adam and logs, takes {whole:.1f} ms "
            f"on average, against {bare:.1f} ms for the bare meta-gradient ({whole / bare - 1:+.1%})."
        )
    rate = f"A large matrix product ran at {results['product_flops'] / 1e9:,.0f} GFLOP/s."
    return "\n".join([*lines, f"\nMeasured on {results['machine']}. {rate}"])


def backbone_table(results):
    rows = [["backbone", "metajax, ms an image", "PyTorch, ms", "ratio", "largest difference in a feature"]]
    for name, result in results.items():
        ours, theirs = result["ms"], result["pytorch_ms"]
        rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x", f"{result['difference']:.0e}"])
    return as_markdown(rows)


def text_tables(results):
    embedding = [["embedding", "metajax, ms", "sentence-transformers, ms", "ratio"]]
    for name, result in results["embedding"].items():
        ours, theirs = 1e3 * result["seconds"], 1e3 * result["peer_seconds"]
        embedding.append([name, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}x"])
    commands = [["metajax fit, 5 examples a class", "seconds"]]
    commands += [[name, f"{seconds:.1f}"] for name, seconds in results["commands"].items()]
    fits = [["15 intents of Banking77, 5 examples each", "seconds", "accuracy"]]
    for side, result in results["setfit"].items():
        fits.append(
            [side if side == "SetFit" else f"mj.fit, {side}", f"{result['seconds']:.1f}", f"{result['accuracy']:.1f}%"]
        )
    return "\n\n".join(map(as_markdown, (embedding, commands, fits)))


def hypergradient_table(results):
    rows = [["workload", "metajax, ms", "fastest PyTorch, ms", "ratio", "relative difference of the gradients"]]
    for name, result in results["workloads"].items():
        ours, (variant, theirs) = result["ms"], min(result["pytorch_ms"].items(), key=lambda item: item[1])
        times = f"{ours:.3g}", f"{theirs:.3g} ({variant})", f"{theirs / ours:.2f}x"
        rows.append([name, *times, f"{result['difference']:.0e}"])
    return f"{as_markdown(rows)}\n\nMeasured on {results['machine']}."


def interface_tables(results):
    commands = [["command", "seconds"], *([name, f"{s:.2f}"] for name, s in results["commands"].items())]
    methods = [["method, on Omniglot", *(f"{what}, ms" for what in results["methods"]["maml"])]]
    methods += [[name, *(f"{ms:.1f}" for ms in times.values())] for name, times in results["methods"].items()]
    growth = [["work", "ms", "at ten times the number", "memory, MB", "at ten times"]]
    for name, (small, large) in results["growth"].items():
        growth.append(
            [name, *(f"{1e3 * s:.1f}" for s, _ in (small, large)), *(f"{mb:.0f}" for _, mb in (small, large))]
        )
    cap = "Under a memory cap of {cap_gigabytes} GiB, {steps} steps trained on a file of {data_gigabytes} GiB."
    return "\n\n".join([*map(as_markdown, (commands, methods, growth)), cap.format(**results["cap"])])


def trpo_table(results):
    rows = [["policy", "PyTorch variant", "metajax, ms", "PyTorch, ms", "speed-up", "floor, ms", "updates differ by"]]
    for width, result in results["widths"].items():
        ours, floor = result["metajax"]["ms"], 1e3 * result["flops"] / results["product_flops"]
        for name, peer in sorted(result["pytorch"].items(), key=lambda item: item[1]["ms"]):
            times = f"{ours:.0f}", f"{peer['ms']:.0f}", f"{peer['ms'] / ours:.2f}x", f"{floor:.0f}"
            rows.append([f"{width}-{width}", name, *times, f"{peer['difference']:.0e}"])
    return f"On {results['machine']}.\n\n{as_markdown(rows)}"
