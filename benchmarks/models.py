"""A whole model on dnnkit, beside eager PyTorch and Inductor: python benchmarks/models.py --help

Every side is channels-last, and has a process of its own. They compile at the same time, and then take turns. A
training step is forward, cross entropy, backward and SGD with momentum. A GPU runs under bfloat16 autocast, and its
compiled sides with mode="reduce-overhead". In inference, Inductor has freezing on.
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
import traceback

import networks
import torch

import dnnkit as dk
import dnnkit.torch

PEERS, OURS = ("eager", "inductor"), ("accelerate", "dnnkit")
ROUNDS, TURN_SECONDS = 7, 0.3


def prepared(options, name, side):
    """The model, and an input."""
    torch.manual_seed(0)
    model = networks.network(name).to(options.device, memory_format=torch.channels_last).train(options.train)
    x = dk.channels_last(torch.randn(options.batch, 3, 224, 224, device=options.device))
    if side in ("inductor", "dnnkit"):
        torch._inductor.config.freezing = side == "inductor" and not options.train
        return torch.compile(model, backend=side, mode="reduce-overhead" if x.is_cuda else None), x
    return dnnkit.torch.accelerate(model) if side == "accelerate" else model, x


def autocast(x):
    return torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda)


def step_of(model, x, options):
    labels = torch.arange(len(x), device=x.device) % 1000
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True) if options.train else None

    def step():
        with torch.set_grad_enabled(options.train), autocast(x):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        if options.train:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def seconds_of(step):
    """Steps follow each other without a pause, since a GPU's host runs ahead."""
    step().item()
    start = time.perf_counter()
    for count in itertools.count(1):
        loss = step()
        if time.perf_counter() - start > TURN_SECONDS:
            loss.item()
            return (time.perf_counter() - start) / count


def peak_bytes(step, device):
    """Beyond what is held between steps. A CUDA graph keeps its memory between them, so all that is reserved counts."""
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_reserved()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def serve(options, name, side, pipe):
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.benchmark = True
    try:
        with dk.config(threads=options.threads):
            model, x = prepared(options, name, side)
            step, start = step_of(model, x, options), time.perf_counter()
            loss, first = step().item(), time.perf_counter() - start
            for _ in range(3):
                step()
            pipe.send((loss, first, peak_bytes(step, options.device)))
            while pipe.recv():
                pipe.send(seconds_of(step))
    except Exception:
        traceback.print_exc()
        pipe.send(None)


def main(options):
    context, pipes = multiprocessing.get_context("spawn"), {}
    for key in itertools.product(options.networks, options.sides):
        pipes[key], other_end = context.Pipe()
        context.Process(target=serve, args=(options, *key, other_end)).start()
    ready = {key: answer for key, pipe in pipes.items() if (answer := pipe.recv())}
    times = {key: [] for key in ready}
    for turn in [True] * ROUNDS + [False]:
        for key in ready:
            pipes[key].send(turn)
            times[key] += [pipes[key].recv()] if turn else []

    medians = {key: statistics.median(each) for key, each in times.items()}
    print(f"{'':22}{'ms':>9}", *(f"over {peer:8}" for peer in PEERS), f"{'peak MB':>9}{'first s':>9}{'first loss':>12}")
    for (name, side), (loss, first, peak) in ready.items():
        seconds = medians[name, side]
        ratios = (f"{medians.get((name, peer), 0) / seconds:12.2f}x" for peer in PEERS)
        print(f"{name:11}{side:11}{seconds * 1e3:9.2f}", *ratios, f"{peak / 1e6:9.0f}{first:9.1f}{loss:12.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=networks.WIDTHS, default=["resnet50"])
    parser.add_argument("--sides", nargs="+", choices=PEERS + OURS, default=PEERS + OURS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--train", action="store_true")
    main(parser.parse_args())
