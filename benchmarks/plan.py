"""The planner's predictions against a real server, on workloads that it did not measure."""

import statistics
import sys

import click
from compare import endpoint

from plancha.bench.load import run_load, summarise
from plancha.bench.workloads import Workload
from plancha.config import Config
from plancha.runtime import Runtime
from plancha.tuning.planning.costs import StepModel
from plancha.tuning.planning.simulation import Job, Replica, poisson, simulate

# With the number of requests, and their rate as a share of the most that the planner expects.
WORKLOADS = {
    "chat, half loaded": (Workload(1, 200, 80, "throughput"), 32, 0.5),
    "long prompts, overloaded": (Workload(1, 1400, 24, "throughput"), 12, 2.0),
    "shared prefix, overloaded": (Workload(1, 60, 150, "throughput", prefix=900), 36, 3.0),
}


@click.command(help=__doc__)
@click.argument("model")
def main(model: str) -> None:
    engine = Runtime().load(model, Config.of(schedule="default")).engine
    with endpoint(
        sys.executable, "-m", "plancha", "serve", model, "--schedule", "default"
    ) as server:
        for name, (workload, count, load) in WORKLOADS.items():
            replica = Replica(StepModel.measure(engine), engine.backend.pages)
            warming, *bodies = workload.bodies(count, name, 30_000)
            jobs = [Job(body["prompt"], body["max_tokens"]) for body in (warming, *bodies)]
            rate = load * count / simulate(replica, jobs, [0] * len(jobs)).seconds
            run = simulate(
                replica, jobs, [0, *(1000 + each for each in poisson(count, rate, name))]
            )
            predicted = (
                count * workload.output / (run.seconds - 1000),
                statistics.median(run.first_token[1:]),
            )

            run_load(server, [warming], 1, None, "", int)
            real = summarise([run_load(server, bodies, count, rate, name, int)], None, None)
            measured = real["throughput"], real["ttft"]["p50"]
            for what, guess, truth in zip(("tokens/s", "TTFT"), predicted, measured, strict=True):
                click.echo(
                    f"{name:26} {what:9} {guess:7.2f} for {truth:7.2f}: {guess / truth - 1:+.0%}"
                )


if __name__ == "__main__":
    main()
