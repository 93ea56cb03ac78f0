from pathlib import Path

from headrace.cli.help import flags_page, serve_help
from headrace.config.server_args import ServerArgs


def test_the_flags_page_is_current():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text(encoding="utf-8")
    assert page == flags_page() + "\n", "run `make docs`"


def test_help_lists_every_real_flag_in_groups_and_no_other():
    lines = serve_help().splitlines()
    listed = [line.split()[0].strip("-,").replace("-", "_") for line in lines if line.startswith("  --")]
    assert sorted(listed) == sorted(["config", *ServerArgs.__struct_fields__])
    assert {"Model:", "Server:"} <= set(lines)
    assert max(map(len, lines)) <= 100
