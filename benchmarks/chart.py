"""Draw one of the README's charts from the figures that `storage.py --json` or `mount.py --json` wrote."""

import argparse
import json

import matplotlib.pyplot as plt

PEERS = {"load": "Load a 256 MiB array", "save": "Save a 256 MiB array", "lines": "Iterate 66 MB of lines"}
MOUNT = {
    "epochs": "3 epochs over 1,200 files, cold",
    "later": "A later epoch",
    "walk": "os.walk and getsize, 1,500 files",
    "write": "Write 200 small files",
    "save": "torch.save, 256 MiB",
    "load": "torch.load, 256 MiB",
}


def panels_of(rows: list[dict]) -> dict[str, list[tuple[float, str]]]:
    if "runner" in rows[0]:
        shown = [row for row in rows if row["runner"] in ("mount", "tuned mount", "mlshim", "mlshim, write-back")]
        return {title: [(row[key], row["runner"]) for row in shown if key in row] for key, title in MOUNT.items()}
    shown = [row for row in rows if row["client"] == "mlshim" or not row["client"].startswith("mlshim")]
    return {title: [(r["seconds"], r["client"]) for r in shown if r["work"] == key] for key, title in PEERS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures")
    parser.add_argument("picture")
    args = parser.parse_args()
    with open(args.figures) as file:
        wanted = panels_of(json.load(file))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mlshim", "font.size": 9})
    lines = len(wanted) // 3
    figure, panels = plt.subplots(lines, 3, figsize=(9.5, 1.8 + 0.8 * lines), layout="constrained", squeeze=False)
    for panel, (title, times) in zip(panels.flat, wanted.items(), strict=True):
        seconds, names = zip(*sorted(times, reverse=True), strict=True)
        bars = panel.barh(names, seconds, color=["#1a73e8" if "mlshim" in name else "#b8bec5" for name in names])
        panel.bar_label(bars, fmt="%.2f s", padding=3)
        panel.set(title=title, xticks=[], xlim=(0, seconds[0] * 1.3))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Shorter is better. Simulated link: 20 ms a request, 50 MB/s a connection.", fontsize=8)
    figure.savefig(args.picture, metadata={"Date": None} if args.picture.endswith(".svg") else None)


if __name__ == "__main__":
    main()
