"""What replay does with any tool's text: where it comes from, how it was saved, and what happens when it is bad."""

import gc
import io
import os
import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.cli import replay as replay_module
from dnnkit.replay import gathering
from dnnkit.replay.job import Overrides
from tests.effort import THOROUGH
from tests.profiler.common import right, slightly_off
from tests.profiler.replay.common import CONV, CONV_PROBLEM

OTHER = f"{CONV} -k 8"
SAVED = {
    "crlf_and_mark": f"\ufeff{CONV}\r\n\r\n",
    "comments": f"#!/bin/sh\n# {OTHER}\n  {CONV}  # the first's\n",
    "prompt": f"(dnnkit) me@box:~/MIOpenDriver$ FIND_MODE=1 /opt/benchdnn/bin/{CONV}",
    "windows": f'PS C:\\> "C:\\Program Files\\MIOpenDriver.exe" {CONV.partition(" ")[2]}\n',
    "continued": CONV.replace(" conv", " \\\r\n conv").replace(" -k", " \\ \n\t-k") + "\n",
    "coloured": f"\x1b[32mstep 1\x1b[0m\n\x1b[1m{CONV}\x1b[0m\n",
    "redirected": f"{CONV} 2>&1 | tee log;\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(replay, tmp_path, name):
    (tmp_path / "lines").write_bytes(SAVED[name].encode())
    assert replay.problems("lines") == [CONV_PROBLEM]


def test_arguments_files_and_standard_input(replay, dnnkit, tmp_path, monkeypatch):
    (tmp_path / "lines").write_text(f"{OTHER}\n{CONV}\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CONV.encode())))
    rows = dnnkit(f"replay '{CONV}' lines - --list --json").rows
    assert [(row["source"], row["repeats"]) for row in rows] == [("<argument 1>:1", 3), ("lines:1", 1)]
    assert dnnkit(f"replay --list --json {CONV}").rows[0]["problem"] == CONV_PROBLEM
    assert replay.problems("lines", "--match 'k 8' --batch-size 3") == [
        CONV_PROBLEM.replace("1,4,6", "3,4,6").replace("4,4,3", "8,4,3")
    ]


def test_logged_calls_replay(replay, tmp_path, capsys):
    with dk.config(log="commands"):
        x = np.ones((3, 2, 7), np.float32)
        dk.lrn(dk.conv(x, np.ones((2, 2, 3), np.float32), activation="relu"), 3)
    (tmp_path / "log").write_text(log := capsys.readouterr().err)
    assert [f"dnnkit profile {row['problem']}" for row in replay.passes("log")] == log.splitlines()
    assert len(log.splitlines()) == 2


def test_our_own_lines_keep_their_options_but_write_nothing(replay, tmp_path):
    line = "dnnkit profile softmax --input 2,3 --algorithm fast --no-time --html page.html --device cuda:1"
    (row,) = replay.rows(line, "--device cpu")
    assert (row["algorithm"], row["seconds"], list(tmp_path.iterdir())) == ("fast", None, [])
    assert replay.problems(line) == ["softmax --input 2,3 --device cuda:1"]
    assert len(replay.problems("python -m dnnkit profile resnet50 --match 7x7")) == 1
    replay.refuses("dnnkit profile conv --help", "--help")


@pytest.mark.parametrize(
    "problem",
    [
        "matmul --input 4,8 --weight 8,4 --no-pack",
        "quantized_matmul --input 4,8 --weight 8,4 --no-pack",
        "im2col --input 1,4,8 --window 3 --padding 1 --pad-value -2.5",
    ],
)
def test_a_listed_line_keeps_the_flags_that_its_problem_does_not_know(replay, problem):
    assert replay.problems(problem) == [problem]


def test_bad_lines_are_reported_and_the_rest_runs(replay, tmp_path):
    huge = f"{CONV} -n 100000 -H 10000"
    (tmp_path / "lines").write_text(f"{CONV} -z odd\n{huge} -W 1000\n{CONV}\n{CONV} -z odd\n")
    run = replay("lines", "--no-time --json")
    assert (run.status, [row["status"] for row in run.rows]) == (2, ["passed"])
    first, again, memory = [line for line in run.err.splitlines() if line.startswith("dnnkit")]
    assert first.startswith("dnnkit: lines:1: --pad_mode must be") and again.startswith("dnnkit: lines:4: ")
    assert memory.startswith("dnnkit: lines:2: ") and "GB of memory" in memory


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("absent.log", "", "'absent.log' is no file"),
        (".", "", "cannot be read"),
        ("notes", "", "holds no command"),
        (CONV, "--jsno", "'--jsno' is no option"),
        (CONV, "--algorithm quick", "--algorithm must be one of"),
        (CONV, "--format native", "give one of them"),
        (CONV, "--match pool", "in no problem's"),
        (CONV, "--dump-dir notes", "not a folder"),
        ("notes", "--html notes", "would overwrite"),
    ],
)
def test_bad_usage(replay, tmp_path, text, options, cause):
    (tmp_path / "notes").write_text("nothing to run\n")
    replay.refuses(text, cause, options=options)


def test_a_failed_check_gives_status_1(replay, algorithms):
    algorithms(wrong=slightly_off)
    run = replay(f"{CONV}\n{OTHER}")
    assert run.status == 1 and "2 failed" in run.out and "<argument 1>:2: conv:2: wrong failed: the error" in run.out


def test_an_algorithm_that_a_primitive_lacks_is_unsupported_there(replay):
    rows = replay.rows(f"{CONV}\nMIOpenDriver lrn -n 1 -F 1", "--list --algorithm gemm")
    assert [row["status"] for row in rows] == ["listed", "unsupported"]


@pytest.mark.parametrize(
    ("text", "options"), [(CONV, "--algorithm ALGO_1"), (f"{CONV_PROBLEM} --algorithm algo_1", "")]
)
def test_an_algorithm_may_be_asked_for_by_another_name(replay, algorithms, text, options):
    algorithms(gemm=right, direct=right)
    assert [row["algorithm"] for row in replay.passes(text, options)] == ["direct"]


@pytest.mark.parametrize("options", ["--json", ""])
def test_rows_are_written_as_they_finish_and_survive_an_interrupt(replay, monkeypatch, capsys, tmp_path, options):
    measure, seen = replay_module.measure, []

    def interrupted(layer, *arguments):
        if layer.name == "conv:1":
            return measure(layer, *arguments)
        seen.append(capsys.readouterr().out)
        raise KeyboardInterrupt

    monkeypatch.setattr(replay_module, "measure", interrupted)
    assert replay(f"{CONV}\n{OTHER}", f"{options} --html page.html").status == 130
    assert "conv:1" in seen[0] and "conv:1" in (tmp_path / "page.html").read_text()


def test_text_stays_text(replay, tmp_path):
    name = "=<script>\x1b[31m[red]$(touch)"
    for options in ("--list", "--no-time --html page.html", "--csv --no-time", "--format native --no-time"):
        out = replay(f"--lrn ic3n{name} ic4", options).out
        assert "\x1b" not in out and "[red]$(touch)" in out and (",=<" not in out)
    assert "=<script>" not in (tmp_path / "page.html").read_text()
    replay.refuses(f"{CONV} ; touch made", "no flag ';'")
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_memory_does_not_grow_with_the_lines(monkeypatch):
    monkeypatch.setattr(gathering, "SPARE_COMMANDS", 10)

    def held(count):
        gatherer = gathering.Gatherer(Overrides(), None, None, pytest.fail)
        tracemalloc.start()
        gatherer.read("log", ((number, f"[{number}] {CONV} -i {number // 10}") for number in range(count)))
        gc.collect()  # which empties the free lists
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert [tally.repeats for tally in gatherer.tallies] == [count]
        return size

    assert held(100) + 30_000 > held(5000)


def test_tune_takes_a_file(dnnkit, script, store, tmp_path):
    (path := tmp_path / "lines").write_text(f"{CONV}\n{CONV}\nMIOpenDriver convfp8 -F 1\n{CONV} -n\n")
    run = dnnkit(f"tune --json {path}")
    assert [(row["problem"], row["repeats"], row["status"]) for row in run.rows] == [(CONV_PROBLEM, 2, "passed")]
    assert run.status == 2 and "lines:3: conv:3 is unsupported" in run.err and "lines:4: -n needs" in run.err
    assert CONV_PROBLEM.removesuffix(" --no-pack") in store.read_text()


SEEDS = (
    "ckProfiler bnorm_fwd -D 4,3,5 -R 0,1 -v 1 0 1 1 2 1",
    "ckProfiler bnorm_bwd -D 4,3,5 -R 0,1 -o 0 0 1 2 1",
    "ckProfiler grouped_conv_fwd 3 1 0 1 1 0 1 2 2 1 3 4 3 1 6 5 2 1 1 1 1 0 2 0",
    "ckProfiler grouped_conv_bwd_weight 1 0 1 1 0 1 1 2 1 3 4 3 6 2 1 1 0 4",
    "ckProfiler conv_tensor_rearrange 1 0 1 1 0 1 1 1 2 1 3 4 3 6 2 1 1 0",
    "image_to_column 1 1 0",
    "MIOpenDriver convint8 -n 2 -c 4 -k 4 -g 2 -u 2 -p 1 -b 1 -_ 3 -I NDHWC -z same",
    "MIOpenDriver conv -m trans -Y 1 -u 2 -l 2 -p 1",
    "MIOpenDriver bnorm -n 2 -D 2 -m 1 -b 1 -f 3 -L NCDHW",
    "MIOpenDriver pool -W 2x4x6x5,200x50x8x1 -y 2 -p 1 -O 2x4x7x3,NHWC",
    "MIOpenDriver softmax -a 0 -m 0 -A 2\nMIOpenDriver lrn -N 3 -K 1 -B 2\nMIOpenDriver activ -m 6 -G 2",
    "MIOpenDriver dropout -d 2,3 -p 0.5 -l 1\nMIOpenDriver rnn -n 3,2 -k 4 -l 2 -U 1 -P 0.5 -p 1 -m lstm",
    "--conv --dt=u8:s8:f32,bf16 --wtag=goihw --attr-post-ops=sum:0.5:1:s8+clip:1:2 g2mb1ic4oc4ih5oh3kh3sh2ph1dh0",
    "--conv --cfg=u8s8u8 --attr-scales=src:common:2+wei:per_oc --attr-zero-points=dst:common:1 ic4oc4iw5kw3",
    "--deconv --dir=BWD_WB --mb=2 --stag=axb --wtag=xba ic4oc4iw5ow9kw3sw2",
    "--bnorm --flags=GCA --dt=s8 --dir=FWD_I --tag=cn --inplace=true ic4eps0.5 --pool --tag=acb ic2iw8ow4kw2sw2dw1",
    "--lrn --alg=WITHIN ic2ih3ls4alpha1beta2k3 --softmax --axis=1 --attr-scales=dst:common:2 2x3_nx",
    "dnnkit profile conv --input 1,4,6 --weight 4,4,3 --padding 1:2 --arrays x=cba,w=float16 --fill=0:3",
)
NOISE = ("", "0", "1", "2", "-1", "2147483647", "9" * 40, "1e999", "nan", "x", ",", ":", " ", "'", "\\", "\0", "٣", "+")


@pytest.mark.parametrize("seed", SEEDS, ids=range(len(SEEDS)))
def test_mangled_text_gives_rows_or_a_named_mistake(replay, seed):
    pieces, chance = re.findall(r"\d+|[A-Za-z]+|.", seed, re.DOTALL), random.Random(seed)
    for _ in range(3000 if THOROUGH else 15):
        mangled = list(pieces)
        for _ in range(chance.randint(1, 3)):
            mangled[chance.randrange(2, len(pieces))] = chance.choice(chance.choice([NOISE, pieces]))
        Path("lines").write_text("".join(mangled))
        run = replay("lines", "--list --json")
        assert (run.status == 0 and run.rows) or (run.status == 2 and run.err.startswith("dnnkit: ")), mangled


def public_files():
    """Each with the descriptors or the commands that its folder's list states."""
    for listing in Path(os.environ.get("DNNKIT_WORKLOADS") or os.devnull).glob("*/SOURCES.md"):
        for name, counts in re.findall(r"^\| `(.+?)` \|(?:.*\|)? (\d[^|]*) \|$", listing.read_text(), re.MULTILINE):
            count = sum(map(int, re.findall(r"\b\d+", counts)))
            yield pytest.param((listing.parent / name).absolute(), count, id=name)


@pytest.mark.parametrize(("path", "count"), list(public_files()))
def test_public_workloads(replay, monkeypatch, path, count):
    from dnnkit.replay import benchdnn, commands

    met, is_batch = [], "benchdnn" in path.parts[-3]
    module, name = (benchdnn, "_jobs") if is_batch else (commands, "command_at")
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: met.append(1) or original(*arguments))
    run = replay(path, "--list --json --batch-size 1")
    assert (run.status, run.err, len(met)) == (0, "", count)
    reasons = {row["reason"] for row in run.rows if row["status"] != "listed"}
    assert all(re.match("(average )?pooling|softmax", reason) for reason in reasons)
