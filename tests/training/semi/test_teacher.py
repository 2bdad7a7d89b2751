import torch
from torch import nn

from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.plans.topology import build_network
from nnunet_wtext.training.semi.components import ComponentFilter
from nnunet_wtext.training.semi.teacher import Teacher, compute_pseudo_labels
from tests.helpers import make_unet_architecture, start_trainer
from tests.training.helpers import build_student_batch, convert_labels_to_regions


def fill_state(network, value):
    for tensor in network.state_dict().values():
        tensor.fill_(value)


def test_update_averages_each_tensor_exactly_once():
    student = build_network(make_unet_architecture(2), 1, 2)
    student.extra = nn.BatchNorm2d(2)
    student.alias = student.extra
    fill_state(student, 0)
    teacher = Teacher(student, decay=0.5)
    fill_state(student, 4)
    teacher.update()
    for tensor in teacher.network.state_dict().values():
        expected = 2 if tensor.is_floating_point() else 4
        assert (tensor == expected).all()
    assert not any(weight.requires_grad for weight in teacher.network.parameters())
    assert not teacher.predict_logits(torch.randn(1, 1, 8, 8, requires_grad=True), [0]).requires_grad


def test_logits_of_a_flipped_image_are_flipped_back():
    student = nn.Conv2d(1, 1, 1)
    student.decoder = nn.Identity()
    image = torch.randn(1, 1, 4, 5)
    torch.testing.assert_close(Teacher(student, decay=0.9).predict_logits(image, [1]), student(image))


def test_pseudo_labels_keep_a_second_component_unless_its_class_is_filtered():
    logits = torch.tensor([[[[0.0] * 7], [[9, 9, -9, 9, -9, -0.1, 9]]]])
    valid_mask = torch.tensor([[[[True] * 6 + [False]]]])
    target, loss_mask = compute_pseudo_labels(SegmentationLoss(), logits, valid_mask, ComponentFilter(), 0.9)
    assert target[0, :, 0].int().tolist() == [[0, 0, 1, 0, 1, 1, 1], [1, 1, 0, 1, 0, 0, 0]]
    assert loss_mask.flatten().int().tolist() == [1, 1, 1, 1, 1, 0, 1]
    target, _ = compute_pseudo_labels(SegmentationLoss(), logits, valid_mask, ComponentFilter(class_indices=(0,)))
    assert target[0, :, 0].int().tolist() == [[0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]]


def test_pseudo_labeled_region_stays_inside_its_parent(dataset):
    convert_labels_to_regions(dataset)
    trainer = start_trainer("BCP", warmup=0)
    organ, lesion = build_student_batch(trainer, next(trainer.dataloader_train)).target.unbind(1)
    assert lesion.sum() > 1000
    assert not (lesion & ~organ).any()
