"""Check many random graphs against the reference, on every core.

    python tests/fuzz/campaign.py --graphs 5000 --jobs 16 --seed 0 --seconds 500
    python tests/fuzz/campaign.py --replay 1234

Graph `n` is made from the seed `n`. Each batch of consecutive graphs shares one executor and one setting.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzz.checks import check_on_device, check_stages, random_setting
from fuzz.graphs import random_graph

import axfuse as af
from axfuse.runtime.build import builder

BATCH = 5
PATIENCE = 180  # seconds, after which a batch counts as hung


def make(seed, target, args):
    choices = random.Random(seed)
    large, packs = choices.random() < args.large, random.Random(f"packs {seed}").random() < args.packed
    return random_graph(choices, large, target.fp64, stretches(seed, args), args.closing, packs)


def setting_for(seed, target, args):
    choices = random.Random(f"setting {seed // BATCH}")
    setting = random_setting(choices, target, args.precision)
    return (
        replace(setting, typical=choices.choice([4, 8, 16, 64, 128, 512, 8192])) if stretches(seed, args) else setting
    )


def stretches(seed, args):
    return random.Random(f"open {seed // BATCH}").random() < args.open


def failure(check, *arguments):
    """None, or one line on what went wrong."""
    try:
        check(*arguments)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = " ".join(str(error).split())[:400]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {text}"
    return None


def check_batch(seeds, args):
    device = af.device(args.device)
    target, tally = device.target, Counter(graphs=len(seeds))
    setting = setting_for(seeds[0], target, args)

    def stages(seed):
        plan = check_stages(make(seed, target, args), target, setting)
        tally.update({"kernels": len(plan.launches), **{name: 1 for name, n in plan.rewrites.items() if n}})

    def run(seeds):
        results, excused = check_on_device([make(seed, target, args) for seed in seeds], device, setting)
        tally.update({"results": results, "results too sensitive to judge": excused})

    failures = {str(seed): found for seed in seeds if (found := failure(stages, seed))}
    seeds = [seed for seed in seeds if str(seed) not in failures]
    if seeds and not args.no_device and (together := failure(run, seeds)):
        alone = {str(seed): found for seed in seeds if (found := failure(run, [seed]))}
        failures |= alone or {" ".join(map(str, seeds)): together}
    return tally, failures


def serve(connection, args):
    os.environ["AXFUSE_CACHE_DIR"] = args.cache  # these kernels are never needed again
    builder._MOST_PROCESSES = 1  # the other cores have graphs of their own
    while seeds := connection.recv():
        connection.send(check_batch(seeds, args))


def work(batches, args, deadline):
    """Feed one process, and start another if a kernel crashes or hangs it."""
    spawn, process = multiprocessing.get_context("spawn"), None
    total = Counter()
    while time.monotonic() < deadline and (seeds := next(batches, None)):
        if process is None:
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=serve, args=(theirs, args), daemon=True)
            process.start()
            theirs.close()
        ours.send(seeds)
        try:
            if ours.poll(max(min(PATIENCE, deadline + 15 - time.monotonic()), 0)):
                tally, failures = ours.recv()
            elif time.monotonic() < deadline:
                raise EOFError
            else:
                break
        except (EOFError, OSError):
            process.kill()
            process.join()
            tally, failures = {}, {" ".join(map(str, seeds)): f"crashed or hung, with status {process.exitcode}"}
            process = None
        for seed, text in failures.items():
            print(f"--replay {seed}: {text}", flush=True)
        total.update({**tally, "failures": len(failures)})
    if process is not None:
        process.kill()
    return total


def replay(args):
    device = af.device(args.device)
    graphs = [make(seed, device.target, args) for seed in args.replay]
    setting = setting_for(args.replay[0], device.target, args)
    print(setting, *(line for graph in graphs for line in graph.recipe), sep="\n", flush=True)
    for graph in graphs:
        check_stages(graph, device.target, setting)
    check_on_device(graphs, device, setting)
    print("passed")


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    parser.add_argument("--seconds", type=float, default=3600, help="start no batch after this long")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--device")
    parser.add_argument("--open", type=float, default=0.4, help="the share of graphs that run at several lengths")
    parser.add_argument("--large", type=float, default=0.15, help="the share of large graphs")
    parser.add_argument("--closing", type=float, default=0.2, help="the share that end in a loop, a sort or the like")
    parser.add_argument("--packed", type=float, default=0.15, help="the share with quantised or streamed weights")
    parser.add_argument("--no-device", action="store_true", help="check the passes only, and build nothing")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="give the campaign's other options too")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    if args.replay:
        return replay(args)
    started, stop = time.monotonic(), args.seed + args.graphs
    firsts = range(args.seed - args.seed % BATCH, stop, BATCH)
    batches = iter([list(range(max(first, args.seed), min(first + BATCH, stop))) for first in firsts])
    with tempfile.TemporaryDirectory() as args.cache, ThreadPoolExecutor(args.jobs) as threads:
        total = sum(threads.map(lambda _: work(batches, args, started + args.seconds), range(args.jobs)), Counter())
    counts = [
        f"{total.pop(name, 0)} {name}" for name in ("graphs", "kernels", "results", "results too sensitive to judge")
    ]
    failures = total.pop("failures", 0)
    print(f"{af.device(args.device)} in {time.monotonic() - started:.0f} s: {', '.join(counts)}, {failures} failures")
    print("graphs that each pass changed:", ", ".join(f"{name} {n}" for name, n in total.items()))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
