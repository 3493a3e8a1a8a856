"""Counts what a device exchanges in a step, from the program that XLA partitions for 8 simulated CPU devices.

    python tests/training/exchanges.py "gpt:small remat=full loss_chunk=2048" "t5:base mesh.tensor=2"

Each argument is a config, then KEY=VALUE overrides. It prints one line of JSON for each. A collective counts its
result's size, times its loops' trips, times (g - 1) / g for a group of g devices. The CPU's compiler widens bfloat16,
so the unit is numbers. It writes a reduce-scatter as an all-reduce and a slice, so an all-reduce counts once.
"""

import json
import math
import re
import sys
from typing import NamedTuple

import jax

from bertgpt import config
from bertgpt.cloud import roofline
from bertgpt.devices import memory
from bertgpt.model import cost
from bertgpt.training import setup
from bertgpt.training.job import Job

KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"


class Collective(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    group: int
    trips: int
    source: str

    @property
    def numbers(self):
        whole = math.prod(self.shape) * (self.group if self.kind == "reduce-scatter" else 1)
        return whole * self.trips * (1 if self.kind == "collective-permute" else (self.group - 1) / self.group)


def group_size(line, devices):
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota[1])
    listed = re.search(r"replica_groups=\{\{([\d,]+)\}", line)
    assert listed or "replica_groups={}" in line or "source_target_pairs" in line, line
    return listed[1].count(",") + 1 if listed else devices


def collectives(program, devices):
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def walk(name, trips):
        for line in bodies[name].splitlines():
            if found := re.match(rf"\s*(?:ROOT )?%\S+ = (.*?) ({KINDS})(?:-start)?\(", line):
                source = re.search(r'op_name="(.*?)"|$', line)[1] or ""
                for shape in re.findall(r"\w\[([\d,]*)\]", found[1]):
                    shape = tuple(int(size) for size in shape.split(",") if size)
                    yield Collective(found[2], shape, group_size(line, devices), trips, source)
            if loop := re.search(r" while\(.*body=%([\w.-]+)", line):
                count = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                assert count or not list(walk(loop[1], 1)), f"a loop of unknown length exchanges: {line}"
                yield from walk(loop[1], trips * int(count[1] if count else 1))
            elif called := re.search(
                r"(?:calls|branch_computations| call\(.*to_apply)=\{?(%[^}\s]+(?:, %[^}\s]+)*)", line
            ):
                branches = (list(walk(name, trips)) for name in re.findall(r"%([\w.-]+)", called[1]))
                yield from max(branches, key=lambda found: sum(one.numbers for one in found))

    return list(walk(re.search(r"^ENTRY %(\S+)", program, re.MULTILINE)[1], 1))


def make(case):
    name, *pairs = case.split()
    values = config.override(config.to_flat(config.get_config(name)), dict(pair.split("=") for pair in pairs))
    job = Job(config.resolve(values))
    return job, setup.make_trainer(job)


def measure(case):
    job, trainer = make(case)
    return job, trainer, collectives(trainer.compile(job.data.abstract_batch()).as_text(), trainer.mesh.size)


def summary(case):
    job, trainer, found = measure(case)
    arch, sizes = job.model.arch, trainer.mesh.shape
    step = memory.Footprint(job.settings, trainer.model, job.data.target_len, trainer.mesh)
    numbers = sum(one.numbers for one in found)

    # Those of the layers, but for the norms' statistics, which are one number for each token.
    in_layers = [one for one in found if "/layers" in one.source and math.prod(one.shape) > step.tokens(arch.stacks[0])]
    along_tensor = [one for one in in_layers if one.group == sizes["tensor"]]
    streams = sum(
        step.tokens(stack) * arch.width * getattr(arch, f"{stack}_layers") * (2 + step.has_cross_attention(stack))
        for stack in arch.stacks
    )
    # What an all-reduce really sends: a reduce-scatter, and then an all-gather.
    one_all_reduce = 2 * streams * trainer.accumulate * (sizes["tensor"] - 1) / sizes["tensor"]
    return {
        "case": case,
        "per_parameter": numbers / sum(cost.parameters(job.model.module).values()),
        "all_reduces_per_sublayer": one_all_reduce and sum(one.numbers for one in along_tensor) / one_all_reduce,
        "numbers": numbers,
        "planned_numbers": sum(roofline.exchanges(step).values()) / step.itemsize,
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    for case in sys.argv[1:]:
        print(json.dumps(summary(case)), flush=True)
