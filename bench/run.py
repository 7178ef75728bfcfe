"""Run the benchmarks and print Markdown tables: python bench/run.py [GROUP ...]"""

import argparse

import harness
import jax
import jobs
import peers
import workloads

import jmmse

GROUPS = {
    "shared": jobs.one_model,
    "wide": jobs.few_rows,
    "pipelines": jobs.pipelines,
    "numpy": jobs.from_numpy,
    "dense": workloads.dense,
    "variants": workloads.variants,
    "gradient": workloads.gradient,
    "hard": workloads.hard,
    "large": workloads.large,
    "applications": workloads.applications,
    "xla": workloads.plain_jax,
    "sweep": workloads.sweep,
    "sides": workloads.sides,
    "small": workloads.small,
    "growth": workloads.growth,
    "peers": peers.compare,
    "huge": workloads.huge,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of {', '.join(GROUPS)}; by default all but huge, which needs 12 GB",
    )
    parser.add_argument("--implementation", choices=["native", "xla"], help="in place of the device's default")
    arguments = parser.parse_args()
    groups = arguments.groups or [name for name in GROUPS if name != "huge"]
    harness.IMPLEMENTATION = arguments.implementation
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    implementation = arguments.implementation or jmmse.default_implementation()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {implementation} implementation")
    for group in groups:
        GROUPS[group]()
