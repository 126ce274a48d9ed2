"""The reference can be read in a checkout, and is whole on the built site."""

from benchmarks import reference

BARE = "Before\n\n<!--\n::: netsim.results.storage.load\n-->\n<!-- end -->\n\nAfter\n"


def test_the_summaries_are_todays():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.rewritten(page), "run python -m benchmarks.reference"


def test_a_checkout_gets_the_summary_and_the_site_the_directive():
    page = reference.rewritten(BARE)
    assert "- [`load`](../netsim/results/storage.py)`(path, " in page
    assert (
        reference.on_page_markdown(page) == "Before\n\n::: netsim.results.storage.load\n\nAfter\n"
    )
