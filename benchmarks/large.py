"""One fit of very many points."""

from functools import partial

from benchmarks.harness import same_fits
from benchmarks.problems import DECAY, PEAK, RINGDOWN, SPECTRUM
from benchmarks.single import jaxfit, looped, scipy


def main():
    sizes = (PEAK, 100_000), *((problem, 2_000_000) for problem in (DECAY, RINGDOWN, SPECTRUM))
    for problem in (problem._replace(points=points) for problem, points in sizes):
        check = partial(same_fits, tolerance=0.05)
        looped(f"`fit`: {problem}", [problem.data()], jaxfit(problem), scipy(problem), check)
