"""Turns each safety check off in turn, and requires the C++ tests to notice.

A changed copy of one source file is linked in front of the libraries, so the tree stays as it is.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/release"

# The file, the condition that becomes false, and the tests to try.
CHECKS = [
    ("patch/replay.cc", "held != *needed", "*Refusal*"),
    ("patch/replay.cc", "wrong != crcs.size()", "*Refusal*"),
    ("patch/replay.cc", "*base != last().target", "*Refusal*:*Chain*"),
    ("patch/container.cc", "check_of(scratch) != segment.check", "*Refusal*"),
    ("patch/container.cc", "crc::of(checked) != load<uint64_t>(footer.data() + 8)", "*Refusal*"),
    ("patch/container.cc", "version != kFormatVersion", "*Refusal*"),
    ("patch/index.cc", "digest_of(index.schema, index.crcs) != index.target", "*Refusal*"),
    ("codec/integer_list.cc", "next > limit", "*Refusal*:Integer*"),
    ("patch/update.cc", "index.crcs[t] != index.crcs[first]", "SharedMemory*"),
    ("tensor/schema.cc", "expected != actual", "*Refusal*"),
    ("tensor/overlap.cc", "meet(all[earlier], all[i])", "SharedMemory*"),
    ("tensor/overlap.cc", "meets_itself(all[i])", "Footprints*"),
    ("tensor/placement.cc", "tiles.missing() != 0", "Strided*"),
    ("tensor/placement.cc", "outer_shape(box, tensor) != shape", "Strided*"),
    ("group/replicas.cc", "value != pieces.back().value", "Shards*"),
    ("stream/format/keyring.cc", "!is_valid(message, signature)", "Trust*"),
    ("stream/format/envelope.cc", "keyring.checks_signatures()", "Trust*"),
    ("stream/format/envelope.cc", "form == kClear && keyring.encrypts()", "Trust*"),
    (
        "stream/format/envelope.cc",
        'as_text(sealed.subspan(checked)) != to_hex(sha256(sealed.first(checked))) + "\\n"',
        "Trust*:Simul*",
    ),
    ("stream/format/download.cc", "to_hex(sha256(bytes)) != hash", "Trust*"),
    ("stream/format/download.cc", "to_hex(sha256(as_stored(chunk))) != hash", "KeptDownload*"),
    ("stream/format/attachments.cc", "!allowed", "Trust*"),
    ("stream/log/commit_log.cc", "record.version.sequence != sequence", "Trust*"),
    ("stream/read/head_tracker.cc", "offered_ < highest_", "Simul*"),
    ("stream/read/head_tracker.cc", "record->stream != stream_", "*Sync*"),
    ("stream/read/head_tracker.cc", "std::abs(age) > max_age_->count()", "Trust*"),
    ("stream/read/reader.cc", "ticket.epoch != epoch_", "*Sync*"),
    ("stream/read/fetch.cc", "note->highest > head->version.sequence", "HostCopy*"),
    ("stream/read/repairs.cc", "++count_ > kMaxRepairs", "*Sync*"),
    ("placed/weights.cc", "found[t] != crcs[t]", "Placed*"),
    ("placed/weights.cc", "!tiling.is_covered[t]", "Placed*"),
    ("placed/weights.cc", "after[t] != crcs[t])", "Shadowed*"),
    ("placed/shadows.cc", "found[*t] != known.remainders[p]", "Shadowed*"),
    ("placed/weights.cc", "!is_proved_[t] && is_shuffled", "Traced*"),
    ("placed/weights.cc", "after[t] == before[t]", "Traced*"),
    ("stream/read/reader.cc", "ticket.epoch != epoch_", "Placed*"),
    ("stream/publish/writer.cc", "job->base() != base_.digest", "Guards*"),
    ("stream/publish/committer.cc", "stored.writer != id_", "Guards*"),
    ("stream/publish/committer.cc", "stored.hash != to_hex(sha256(sealed))", "Guards*"),
    ("stream/publish/committer.cc", "sequence != draft.summary.sequence", "Guards*"),
    ("stream/publish/intake.cc", "crc != crcs[r]", "Streaming*"),
    ("stream/publish/shard_plan.cc", 'check_cover(held.info, boxes, "shards")', "Shards*"),
    ("stream/publish/resharding.cc", 'check_cover(tensor.info, boxes, "shards")', "Resharded*"),
    ("stream/maintain/retention.cc", "key.starts_with(object.key)", "Simul*"),
    ("stream/publish/snapshot_baseline.cc", "is_straddled(chain, part)", "*ResumesByPatches*"),
    ("checkpoint/files.cc", "now.written != stamps_[number].written", "ProvedFiles*"),
    ("checkpoint/files.cc", "is_unfinished() || may_be_partial", "ProvedFiles*"),
    ("stream/subscribe/file_holder.cc", "now != stamps_", "ProvedFiles*"),
    (
        "stream/subscribe/journal.cc",
        "file.stamp().identity != files.stamps()[number].identity",
        "ProvedFiles*",
    ),
    ("stream/subscribe/journal.cc", "!can_write_in_place(files)", "ProvedFiles*"),
    ("stream/subscribe/journal.cc", "now->identity != opened.identity", "ProvedFiles*"),
    (
        "stream/subscribe/journal.cc",
        "replay_journal(files, journal, targets, {execution.threads}).after != journal.target()",
        "ProvedFiles*",
    ),
    ("stream/subscribe/synced_folder.cc", "context_.keyring().checks_signatures()", "ProvedFiles*"),
    ("stream/fleet/lineage.cc", "known->second != report.digest", "Reports*"),
    ("stream/fleet/lineage.cc", "claimed > lineage->newest", "Reports*"),
    ("stream/fleet/report_checker.cc", "head->writer != writer_", "Reports*"),
    (
        "stream/fleet/report_checker.cc",
        "highest_listed(context_, key_names::kVersions) < last->version.sequence",
        "Reports*",
    ),
    (
        "stream/fleet/worker_registry.cc",
        "reports_.size() == kMaxWorkers",
        "WorkerRegistry*:Reports*",
    ),
    ("stream/read/head_tracker.cc", "record && has_diverged(*record)", "Reports*"),
    ("stream/read/fetch.cc", "kept.front().version.digest != held.digest", "Reports*"),
    ("stream/read/reader.cc", "use_ != Use::kNone || waiting_commits_ != 0", "Forks*"),
    ("stream/fleet/lineage.cc", "known->second != report.digest", "Simul*"),
    ("stream/read/route_finder.cc", "successor->previous != record->hash", "Guards*"),
    ("stream/log/catalog.cc", "check_not_rolled_back(context, head)", "RolledBack*"),
    ("stream/log/tag_table.cc", "table.reserved.contains(number)", "Tags*"),
    ("stream/read/head_tracker.cc", "moves_[tag.tag] > tag.move", "Channels*"),
    ("stream/read/start.cc", "found != digest", "Starts*"),
    ("stream/maintain/copy.cc", "line != line_for(source_, last)", "Mirrors*"),
    ("stream/publish/writer.cc", "meet_ranks()", "Fleet.RanksThatComeEarly*"),
    ("stream/fleet/reporter.cc", "heartbeats_->await_sent(kLongestWait)", "Fleet.ACallThatFails*"),
    ("base/fork.cc", "delaying_threads != own_share()", "Forks*"),
]


def disabled(source: str, condition: str) -> str:
    """The source may also spell a `!=` as its opposite."""
    for text, constant in [(condition, "false"), (condition.replace("!=", "=="), "true")]:
        pattern = r"\s+".join(map(re.escape, text.split()))
        changed, count = re.subn(pattern, constant, source, count=1)
        if count:
            return changed
    raise LookupError(f"no check reads {condition}")


def first_failure(file: str, condition: str, tests: str, scratch: Path) -> str | None:
    path = ROOT / "src" / file
    (scratch / path.name).write_text(disabled(path.read_text(), condition))
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    (unit,) = [each for each in commands if f'"{path}"' in Path(each["file"]).read_text()]
    (scratch / "unit.cc").write_text(
        Path(unit["file"]).read_text().replace(str(path), str(scratch / path.name))
    )
    flags = unit["command"].partition(" -o ")[0]
    steps = subprocess.check_output(
        ["ninja", "-t", "commands", "weightpulse_tests"], cwd=BUILD, text=True
    )
    link = steps.splitlines()[-1].replace(
        "-o tests/weightpulse_tests", f"changed.o -o {scratch}/tests"
    )
    link = re.sub(r"-Wl,--dependency-file=\S+", "", link).replace(
        "changed.o", f"{scratch}/changed.o"
    )
    build = f"{flags} -O0 -w -c {scratch}/unit.cc -o {scratch}/changed.o && {link}"
    subprocess.run(build, shell=True, cwd=BUILD, check=True)
    run = [f"{scratch}/tests", f"--gtest_filter={tests}", "--gtest_fail_fast"]
    result = subprocess.run(run, capture_output=True, text=True, errors="replace", timeout=600)
    return (
        re.findall(r"RUN +\] (\S+)", result.stdout.partition("Failure")[0])[-1]
        if result.returncode
        else None
    )


def main() -> None:
    missed = 0
    for file, condition, tests in CHECKS:
        if sys.argv[1:] and not any(word in f"{file} {condition}" for word in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            failure = first_failure(file, condition, tests, Path(scratch))
        print(f"{file}, {condition[:50]}: {failure or 'NO TEST NOTICED'}", flush=True)
        missed += failure is None
    sys.exit(f"{missed} checks have no test" if missed else None)


if __name__ == "__main__":
    main()
