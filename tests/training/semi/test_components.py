import numpy as np
import pytest
import torch
from scipy import ndimage

from nnunet_wtext.training.semi.components import ComponentFilter, keep_largest_component
from tests.helpers import start_trainer


@pytest.mark.parametrize("shape", [(64, 50), (20, 32, 27)])
@pytest.mark.parametrize("seed", range(10))
def test_largest_component_matches_scipy(shape, seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    mask = noise > np.quantile(noise, 0.5 + 0.04 * seed)
    components, _ = ndimage.label(mask, np.ones([3] * len(shape)))
    expected = components == np.bincount(components[mask]).argmax()
    np.testing.assert_array_equal(keep_largest_component(torch.from_numpy(mask)[None, None])[0, 0], expected)


def test_calibrated_filter_skips_classes_with_several_reference_components():
    masks = torch.zeros(4, 3, 150, 131, dtype=torch.bool)
    masks[:, 0, 5:60, 5:60] = True
    masks[:, 1, 100:120, 10:30] = True
    masks[0, 1, 100:110, 120:] = True  # a second component, in the first sample only
    component_filter = ComponentFilter.from_reference_masks([masks], [masks])
    assert component_filter == ComponentFilter(filter_foreground=False, class_indices=(0,))

    noisy_masks = masks.clone()
    noisy_masks[:, 0, 140:, 125:] = True
    assert torch.equal(component_filter(noisy_masks), masks)

    connected = masks[1:]
    assert ComponentFilter.from_reference_masks([connected], [connected]).class_indices == (0, 1)
    mostly_connected = [masks[:1]] + [connected] * 20
    assert ComponentFilter.from_reference_masks(mostly_connected, [connected]).class_indices == (0,)
    first_class = masks[:, :1]
    assert ComponentFilter.from_reference_masks([first_class], [first_class]).filter_foreground


def test_default_filter_keeps_every_component(dataset):
    trainer = start_trainer("BCP")
    lesions = torch.zeros(1, 2, 24, 24, 24, dtype=torch.bool)
    lesions[..., :5, :5, :5] = True
    lesions[..., 12:15, 12:15, 12:15] = True
    assert torch.equal(trainer.component_filter(lesions), lesions)
