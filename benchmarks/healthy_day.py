"""False incidents and false alerts on a healthy day of eight replicas.

    python -m benchmarks.healthy_day [--seed N] [--peak REQUESTS_A_SECOND] [--hours N]

All of it is simulated, by the product's own replay: the plain simulator in tests/ is too slow for a day.
The load swings fourfold, every pod is replaced once in a rolling restart, and three of the eight have a
slower GPU, which their spans do not name. Exits 1 if a target is missed.
"""

import argparse
import sys
import time

import numpy as np

from taillens.base.alert_settings import Alerts
from taillens_data.tables import Rows
from taillens_diagnosis.alerts.rule_engine import RuleEngine
from taillens_diagnosis.alerts.states import State
from taillens_diagnosis.core.options import AnalysisOptions
from tests.diagnosis.pipeline import diagnose
from tests.diagnosis.simulated import START_NS, load, served
from tests.diagnosis.steady import slower

STEP_FACTORS = (4.0,) * 5 + (6.4,) * 3  # on the tests' engine: steps of 20 and 32 ms
NIGHT = 0.25  # of the peak load
RESTART_FROM, RESTART_EVERY_S, DOWN_S = 0.45, 240, 180  # the rollout starts near the peak
MOST_INCIDENTS, MOST_ALERTS = 1, 0


def healthy_day(seed: int, peak: float, day_s: float) -> Rows:
    random = np.random.default_rng(seed)
    at = np.sort(random.uniform(0, day_s, random.poisson(peak * day_s)))
    at = at[random.random(len(at)) < NIGHT + (1 - NIGHT) * np.sin(np.pi * at / day_s) ** 2]
    prompt = np.minimum(np.ceil(random.lognormal(np.log(400), 0.7, len(at))), 3000)
    output = np.minimum(np.ceil(random.lognormal(np.log(150), 0.6, len(at))), 1000) + 1

    pods = len(STEP_FACTORS)
    stops = RESTART_FROM * day_s + RESTART_EVERY_S * np.arange(pods)
    pod = random.integers(pods, size=len(at))
    down = (at >= stops[pod]) & (at < stops[pod] + DOWN_S)
    pod[down] = (pod[down] + random.integers(1, pods, down.sum())) % pods
    parts = []
    for number, factor in enumerate(STEP_FACTORS):
        for age, when in (("old", at < stops[number]), ("new", at >= stops[number])):
            own = when & (pod == number)
            requests = load(at[own] * 1000, prompt[own], output[own])
            parts.append(served(requests, slower(factor), seed=number, replica=f"vllm/{age}-{number}"))
    return Rows.concat(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peak", type=float, default=8, metavar="REQUESTS_A_SECOND")
    parser.add_argument("--hours", type=float, default=24)
    arguments = parser.parse_args()
    started = time.process_time()
    rows = healthy_day(arguments.seed, arguments.peak, arguments.hours * 3600)

    result = diagnose(rows, AnalysisOptions(any_metric=True))
    print(f"{rows.requests.num_rows:,} simulated requests. {result.finding.text}")
    print(f"False incidents: {len(result.incidents)} (at most {MOST_INCIDENTS})")
    for incident in result.incidents:
        print(f"  {incident.text}")

    settings = Alerts()
    passes = RuleEngine(settings.resolve(None), START_NS).play(rows.requests, settings.interval_s)
    fired = [(at, alert) for at, changed in passes for alert in changed if alert.state is State.FIRING]
    print(f"False alerts: {len(fired)} (at most {MOST_ALERTS})")
    for at, alert in fired:
        print(f"  after {(at - START_NS) / 3.6e12:.2f} h, {alert.rule}: {alert.reading.text}")
    print(f"{time.process_time() - started:.0f} s of CPU.")
    return int(result.finding.fault or len(result.incidents) > MOST_INCIDENTS or len(fired) > MOST_ALERTS)


if __name__ == "__main__":
    sys.exit(main())
