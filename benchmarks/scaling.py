"""Whether time grows faster than the work: every primitive at a usual size, and at ten times its batch or its pixels.

Run it as `python -m benchmarks.scaling` for the CPU, or with `gpu` after that. The usual size is past a CPU's caches,
since otherwise the ratio would mostly show the speed of its memory. Names after the device choose some of the calls.
"""

import sys
import time

from dnnkit.core.spec import Device
from tests.scale import large
from tests.soak.usual import usual_calls

USUAL, LARGER = (128, 28), {"10x batch": (1280, 28), "10x pixels": (128, 88)}  # the batch, and the side of an image
SUSPECT = 1.5  # times the work's own growth


def seconds(name, batch, side, device):
    """The fastest of a few calls, into an `out` whose pages are there already. Every image is the same."""
    one, call = (usual_calls(each, side, device=device, outputs=64)[name] for each in (1, batch))
    wait = sys.modules["torch"].cuda.synchronize if device.kind == "gpu" else lambda: None
    arrays = [spec and large.tiled(period, spec) for period, (_, spec) in zip(large.periods(one), call.operands[0])]
    out, times = large.zeros(call.problem.out), []
    for _ in range(4):
        wait()
        start = time.perf_counter()
        call.primitive.call((*arrays, out), call.options, call.values)
        wait()
        times.append(time.perf_counter() - start)
    return min(times)


def pixels(batch, side):
    return batch * side * side


def main(kind="cpu", *names):
    if kind == "gpu":
        import torch  # noqa: F401
    device, worst = Device(kind), (0.0, "")
    print(f"{'time for each pixel, over the usual size':44}{'usual, ms':>10}", *(f"{each:>11}" for each in LARGER))
    for name in names or usual_calls(1, 8):
        base = seconds(name, *USUAL, device)
        ratios = [seconds(name, *size, device) / base * pixels(*USUAL) / pixels(*size) for size in LARGER.values()]
        worst = max(worst, (max(ratios), name))
        print(
            f"{name:44}{base * 1e3:10.2f}",
            *(f"{each:11.2f}" for each in ratios),
            "!" * (max(ratios) > SUSPECT),
            flush=True,
        )
    print(f"The worst is {worst[0]:.2f}, in {worst[1]}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
