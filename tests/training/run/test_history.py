from nnunet_wtext.training.run.history import reduce_metrics


def test_metric_is_averaged_over_the_ranks_that_report_it():
    states = [{"loss": [2.0, 2.0]}, {"loss": [4.0, 1.0], "volume": [3.0, 2.0]}]
    assert reduce_metrics(states) == {"loss": 2.0, "volume": 1.5}
