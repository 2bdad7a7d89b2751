from nnunet_wtext.benchmark.methods import METHODS, expand_methods, get_method, sort_methods
from nnunet_wtext.plans.options import Options


def test_ablations_have_distinct_valid_options():
    methods = [METHODS[name] for name in expand_methods(["wtbcp-ablation", "patch-free-ablation"])]
    assert len({(method.trainer, Options(**method.options)) for method in methods}) == 12


def test_methods_are_sorted_only_if_all_are_known():
    assert sort_methods(["wtbcp", "supervised", "wtbcp"]) == ["supervised", "wtbcp"]
    assert sort_methods(["wtbcp", "custom", "supervised"]) == ["wtbcp", "custom", "supervised"]


def test_trainers_and_budgets_are_methods():
    names = expand_methods(["nnUNetTrainerNoMirroring@1.5H", "WTBCP", "Stock@own", "stock@4x", "stock"])
    assert names == ["stock", "stock@4x", "stock@own", "wtbcp", "nnUNetTrainerNoMirroring@1.5h"]
    methods = [get_method(name) for name in names]
    assert [method.is_stock for method in methods] == [True, True, True, False, True]
    assert [method.get_minutes(10) for method in methods] == [10, 40, None, 10, 90]
    assert [method.get_minutes(None) for method in methods] == [None, None, None, None, 90]
