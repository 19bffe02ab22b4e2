import json
import sys
from contextlib import suppress

import polars as pl
import psutil
import pytest
from helpers import at, counting, stepping

import replay

LOGGER = """import sys
log = open(sys.argv[1], 'a')
for line in sys.stdin:
    log.write(line); log.flush(); print(flush=True)"""


def python(code, *arguments):
    return [sys.executable, "-S", "-c", code, *arguments]


def failure(code, rows=5, **options):
    sim = stepping("1h")
    sim.add_table(counting(rows)).send_to(python(code), **options)
    with pytest.raises(replay.OutputError) as raised:
        sim.run()
    assert sim.state == "failed" and not sim.summary().complete
    return str(raised.value)


def test_the_program_gets_each_row_as_play_writes_it(tmp_path):
    sim = stepping()
    frame = at(0, 1.5, Text=["a\nb", None], Raw=[b"\x00", b""])
    sim.add_table(frame).send_to(python(LOGGER, tmp_path / "log"))
    sim.run()
    assert list(map(json.loads, (tmp_path / "log").read_text().splitlines())) == [
        {"Timestamp": "1970-01-01T00:00:00+00:00", "Text": "a\nb", "Raw": "AA=="},
        {"Timestamp": "1970-01-01T00:00:01.500+00:00", "Text": None, "Raw": ""},
    ]


def test_batches_far_larger_than_a_pipe_do_not_block():
    sim = stepping("1000h")
    echo = "import os\nwhile text := os.read(0, 65536): os.write(1, text)"
    sim.add_table(counting(200_000)).send_to(python(echo))
    assert "confirmed 200,000 of 200,000 rows" in sim.run().summary().notes[0]


def test_after_the_program_dies_the_run_goes_on_from_the_first_unanswered_row(tmp_path):
    dies_once = LOGGER.replace(
        "    log.write", "    if '\"N\":7' in line and not first: sys.exit('boom')\n    log.write"
    )
    sim = stepping("5s")
    sim.add_table(counting(20)).send_to(
        python(dies_once.replace("\nfor", "\nfirst = log.tell()\nfor"), tmp_path / "log")
    )
    with pytest.raises(replay.OutputError, match=r"exited with code 1, after saying: boom\. 7 of the \d+ rows sent"):
        sim.run()
    assert sim.run().state == "complete"
    assert pl.read_ndjson(tmp_path / "log")["N"].to_list() == list(range(20))


def test_a_program_that_answers_too_little_fails():
    message = failure("for line in open(0):\n    if '3' not in line: print()")
    assert "exactly one line for each row" in message and "4 of the 5 rows" in message


def test_a_program_that_answers_too_much_fails():
    assert "more lines than it was sent" in failure("for line in open(0): print('a'); print('b')")


def test_a_program_that_fails_at_its_end_fails_the_run():
    assert "exited with code 3" in failure("for line in open(0): print()\nraise SystemExit(3)")


def test_a_silent_program_is_given_up_and_ended(tmp_path):
    message = failure(
        f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(99)",
        timeout="200ms",
    )
    assert "confirmed nothing for 200 ms" in message and "0 of the 5 rows" in message
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_bad_commands_are_refused_at_once():
    table = stepping().add_table(counting(1))
    with pytest.raises(replay.SettingError, match="as a list") as refusal:
        table.send_to("consumer --token hunter2")
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(replay.OutputError, match="no such program"):
        table.send_to(["no-such-program-here"])


def test_arguments_stay_out_of_labels():
    sim = stepping()
    sim.add_table(counting(1)).send_to(python("for line in open(0): print()", "--password=hunter2"))
    assert "hunter2" not in f"{sim.run().summary()} {sim.profile()['Label'].tolist()}"


def test_a_program_that_exits_and_leaves_a_child_is_told_at_once_and_the_child_is_ended(tmp_path):
    code = f"""import subprocess, sys
child = subprocess.Popen([sys.executable, '-S', '-c', 'import time; time.sleep(99)'])
open({str(tmp_path / "pid")!r}, 'w').write(str(child.pid))
sys.exit(3)"""
    assert "exited with code 3" in failure(code)
    with suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_a_program_that_died_gets_no_headroom():
    sim = stepping("2s")
    sim.add_table(counting(9)).send_to(python("input(); print()"))
    with pytest.raises(replay.OutputError):
        sim.run()
    verdict = sim.capacity()
    assert verdict.keeps_up is None and not verdict.headroom
    assert "has not confirmed its rows" in str(verdict) and "confirmed 1 of" in str(verdict)
