"""An animated GIF of a run, seen along the z axis."""

from pathlib import Path
from typing import Any

import numpy as np

from prism.aie.samples import Array
from prism.plots import require_matplotlib

MAX_FRAMES = 200
_FRAME_MILLISECONDS = 60


class Animation:
    """Keeps evenly spaced states, and the final one, of a run of `steps` steps."""

    def __init__(self, steps: int) -> None:
        require_matplotlib()
        self._steps = steps
        self._stride = max(1, -(-steps // (MAX_FRAMES - 1)))
        self._frames: dict[int, Array] = {}

    def record(self, step: int, particles: Array) -> None:
        if step % self._stride == 0 or step == self._steps:
            self._frames[step] = particles[:, :3].copy()

    def save(self, path: Path) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure
        from PIL import Image

        first = self._frames[0].astype(np.float64)
        centre = np.median(first, axis=0)
        reach = 1.25 * np.percentile(np.abs(first - centre)[:, :2], 99) or 1.0
        figure = Figure(figsize=(5, 5), dpi=96, layout="tight")
        canvas: Any = FigureCanvasAgg(figure)
        axes = figure.add_subplot(aspect="equal", xlabel="x", ylabel="y")
        axes.set_xlim(centre[0] - reach, centre[0] + reach)
        axes.set_ylim(centre[1] - reach, centre[1] + reach)
        size = float(np.clip(100 / np.sqrt(len(first)), 1, 5))
        (dots,) = axes.plot([], [], ".", markersize=size, animated=True)
        title = axes.set_title("step", animated=True)
        canvas.draw()
        background = canvas.copy_from_bbox(figure.bbox)
        images = []
        for step, positions in self._frames.items():
            canvas.restore_region(background)
            dots.set_data(positions[:, 0], positions[:, 1])
            title.set_text(f"{len(first):,} particles, step {step}")
            axes.draw_artist(dots)
            axes.draw_artist(title)
            image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
            images.append(image.quantize(32, Image.Quantize.FASTOCTREE))
        images[0].save(
            path,
            "GIF",
            save_all=True,
            append_images=images[1:],
            duration=_FRAME_MILLISECONDS,
            loop=0,
        )
