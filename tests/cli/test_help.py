from pathlib import Path

from headrace.cli.help import flags_page, serve_help
from headrace.config.model_args import ModelArgs
from headrace.config.server_args import ServerArgs


def test_the_flags_page_is_current():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text(encoding="utf-8")
    assert page == flags_page() + "\n", "run `make docs`"


def test_help_lists_every_real_flag_in_groups_and_no_other():
    lines = serve_help().splitlines()
    listed = [line.split()[0].strip("-,").replace("-", "_") for line in lines if line.startswith("  --")]
    fields = [name for name in (*ServerArgs.__struct_fields__, *ModelArgs.__struct_fields__) if name != "server"]
    assert sorted(listed) == sorted(["config", *fields])
    assert {"Model:", "Server:"} <= set(lines)
    assert max(map(len, lines)) <= 100
