from validator.check import server
from validator.check.options import ProbeEvent
from validator.cli.reporting import probe_progress


def test_a_line_comes_every_ten_seconds_and_none_before():
    lines = []
    on_step = server.progress_lines(lines.append, clock=iter([100, 101, 109, 110, 119, 125]).__next__)
    for rows in range(1, 6):
        on_step(ProbeEvent("m", "1", 1, rows, 0.1))
    assert lines == [
        "still checking after 10 s; m v1: batch 1, 3 rows sent",
        "still checking after 25 s; m v1: batch 1, 5 rows sent",
    ]


def test_without_a_terminal_progress_goes_to_standard_error_and_no_name_forges_a_line(monkeypatch, capsys):
    monkeypatch.setattr(server, "_PROGRESS_SECONDS", 0)
    with probe_progress() as on_step:
        on_step(ProbeEvent("m\nerror", "1", 4, 12, 0.1))
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "batch 4, 12 rows sent" in err
