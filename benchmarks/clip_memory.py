"""The RAM that reading clips takes, whatever their length: python -m benchmarks.clip_memory

A 720p clip of 6 seconds, and the same one looped for an hour, are checked and then read at 832x480 and 81 frames.
Last, such clips are prefetched as a rank does for the cache. Each case has its own process. It needs 2 GB of disk.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil

FPS = 30
SECONDS = 6
PREFETCHED = 8


def write_short(path: Path) -> Path:
    picture = np.random.default_rng(0).integers(0, 256, (90, 160, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", FPS, {"preset": "veryfast"}, width=1280, height=720, bit_rate=3 * 10**6
        )
        for number in range(SECONDS * FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 3 * number, axis=1))))
        container.mux(stream.encode())
    return path


def write_hour(short: Path, path: Path) -> Path:
    with av.open(str(short)) as source, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for loop in range(3600 // SECONDS):
            source.seek(0)
            for packet in source.demux():
                if packet.size:
                    shift = int(loop * SECONDS / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)
    return path


def measure(name: str, path: Path, count: int) -> None:
    from zlaunch.cache import caching_in
    from zlaunch.data.images.catalog import FoundImage, check_images
    from zlaunch.data.images.clips import ClipLengths
    from zlaunch.data.prefetch import prefetch
    from zlaunch.spec.schema import DataSpec
    from zlaunch.tasks.diffusion.conditioning import View

    def peak() -> str:
        most = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        return f"+{(most - before) / 1e9:.2f} GB"

    with caching_in(path.parent / "cache"):
        before, start = psutil.Process().memory_info().rss, time.monotonic()
        (image,), _ = check_images([FoundImage(name, path, ["a"])], DataSpec(), "data.path", ClipLengths((81,), 16))
        checked = f"checked in {time.monotonic() - start:.1f} s, {peak()}"
        start = time.monotonic()
        for _ in prefetch(View.pixels, [View(image, (832, 480), frames=81, fps=16)] * count):
            time.sleep(3 if count > 1 else 0)  # The VAE is slower than the reading, so the queue is full.
        read = f"read in {time.monotonic() - start:.1f} s, {peak()}"
    print(f"{name}, {path.stat().st_size / 1e9:.3f} GB: {checked}; {read}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        short = write_short(Path(folder) / "short.mp4")
        hour = write_hour(short, Path(folder) / "hour.mp4")
        for case in (("6 seconds", short, 1), ("1 hour", hour, 1), (f"{PREFETCHED} in a row", hour, PREFETCHED)):
            process = multiprocessing.get_context("spawn").Process(target=measure, args=case)
            process.start()
            process.join()


if __name__ == "__main__":
    main()
