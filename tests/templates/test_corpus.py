from tests.templates.corpus import NAMES, load


def test_every_template_compiles():
    assert len(NAMES) > 80
    assert all(load(name).source for name in NAMES)
