"""What the run must show. Each check returns whether it holds, and its finding in words."""

import statistics
from typing import Any

from journal import Event, Journal
from weightpulse import Version

Finding = tuple[bool, str]
TARGET_SHARE = 0.02


def same_logprobs(name: str, own: Any, fresh: Any, earlier: Any) -> Finding:
    """`earlier` are the server's logprobs one version back. They show that the check can tell."""
    if own != fresh:
        return False, f"{name}: its logprobs differ from those of a fresh start"
    if earlier == fresh:
        return False, f"{name}: its logprobs are the same one version back, so they prove nothing"
    return True, f"{name}: its logprobs equal those of a fresh start; one version back they do not"


def only_kills_fail_requests(journal: Journal) -> Finding:
    outages = list(zip(journal.read("kill"), journal.read("back"), strict=True))
    failures, requests = journal.read("failure"), journal.read("request")
    for failure in failures:
        if not any(
            kill["address"] == failure["server"] and kill["time"] <= failure["time"] <= back["time"]
            for kill, back in outages
        ):
            return False, f"a request to {failure['server']} failed: {failure['error']}"
    across = sum(len(request["versions"]) > 1 for request in requests)
    return across > 0, (
        f"{len(requests):,} requests were answered, {across} of them across an update; "
        f"{len(failures)} failed, each to a server that was killed"
    )


def staleness_is_bounded(steps: list[Event], versions: dict[int, Version], bound: int) -> Finding:
    """This goes by the stream's own record of steps and epochs, and not by the trainer's."""
    ages = []
    for step in steps:
        now = versions[step["sequence"]]
        for made_by in (versions[sequence] for sequence in step["learnt_from"]):
            if made_by.epoch != now.epoch:
                return False, f"step {now.step} learnt from step {made_by.step} of another epoch"
            ages.append(now.step - made_by.step)
    return max(ages) <= bound, f"rollouts were {max(ages)} steps old at most; the bound is {bound}"


def standstill(journal: Journal, name: str) -> str:
    """A server's pauses, as a share of the time for which it had a request under way.

    The first update after each start counts in full, with its trace of the engine's loader. An
    update that ended too close to the next to be seen counts as the longest pause that was seen.
    """
    updates = [each for each in journal.read("update") if each["name"] == name]
    pauses = [each["pause"] for each in updates]
    count = sum({each["instance"]: each["number"] for each in updates}.values())
    unseen = count - len(updates)
    still = sum(pauses) + unseen * max(pauses)
    first = sum(each["pause"] for each in updates if each["number"] == 1)
    address = updates[0]["server"]
    busy = sum(each["seconds"] for each in journal.read("request") if each["server"] == address)
    return (
        f"{name} stood still for {still / busy:.2%} of its {busy:,.0f} s of generation "
        f"({'under' if still < TARGET_SHARE * busy else 'NOT under'} {TARGET_SHARE:.0%}), "
        f"in {count} updates, {unseen} of them unseen.\n"
        f"    The first update after each start, with its trace: {first / busy:.2%}. "
        f"It comes before the server takes requests.\n"
        f"    All later updates: {(still - first) / busy:.2%}. "
        f"The median pause is {1000 * statistics.median(pauses):.0f} ms."
    )
