"""The pages that come from definitions are up to date."""

from pages import PAGES, matches

from mlgraph.dialects.tensor import TENSOR
from tools import write_spec


def test_no_page_is_stale():
    fresh = write_spec.pages()
    assert fresh.keys() == {page for page in PAGES if page.read_text("utf-8").startswith(write_spec.NOTICE)}
    for path, text in fresh.items():
        # Results may differ in their last digit from one machine to another.
        old, new = (each.replace("...", "…") for each in (path.read_text("utf-8"), text))
        assert matches(old, new), f"{path.name} is stale: run `make spec`"


def test_every_tensor_op_has_an_example():
    shown = write_spec.words("tensor_ops.toml")["examples"]
    # Every example yields, and only a placed module can transfer.
    assert {op.name.partition(".")[2] for op in TENSOR.operations} - shown.keys() == {"yield", "transfer"}
