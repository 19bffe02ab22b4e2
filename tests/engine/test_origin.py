import pytest

from replay.engine.origin import source_line


@pytest.mark.parametrize(
    "line",
    [
        'table.write_kafka("t", servers, config={"sasl_pasword": "hunter2"})',
        'table.write_kafka("t", servers, config=BASE | {"SASL_PASSWORD": "hunter2"})',
        'table.write_kafka("t", servers, config=BASE | {"ssl.key.pem": "hunter2"})',
        'table.send_to(["pricer", "-p", "hunter2"])',
        'table.subscribe(partial(post, "--api-token", "hunter2"))',
    ],
)
def test_a_quoted_line_stops_before_a_secret(line, tmp_path):
    (path := tmp_path / "query.py").write_text(f"{line}\ntable.where('Secretary == 1').view('Token')\n")
    shown = source_line(str(path), 1)
    assert "hunter2" not in shown and line.startswith(shown.removesuffix(" ..."))
    assert source_line(str(path), 2).endswith("view('Token')")
