"""Write tiny files in the layouts of the papers' data."""

import zlib

import h5py
import nibabel
import numpy as np

from nnunet_wtext.datasets.split_file import PAPER_SPLITS, read_split_names


def generate_case(name, size, num_classes=1):
    """Return an image and a mask that are unique to `name`, with a different length on each axis."""
    mask = np.zeros((size, size + 1, size + 2), np.uint8)
    for label in range(1, num_classes + 1):
        mask[label:-1, 1 : size // 2 + 1, 1:-2] = label
    noise = np.random.default_rng(zlib.crc32(name.encode())).normal(size=mask.shape)
    return (3 * mask + noise).astype(np.float32), mask


def write_hdf5_case(path, size=6, *, has_label=True):
    """Write an HDF5 file with `image` and `label`, and return those arrays."""
    image, mask = generate_case(f"{path.parent.name}/{path.name}", size)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["image"] = image
        if has_label:
            file["label"] = mask
    return image, mask


def write_acdc_patient(directory, frames=(1, 12)):
    """Write a patient as ACDC does: the sform has unit spacing, and only pixdim has the true one."""

    def save(name, voxels):
        image = nibabel.Nifti1Image(voxels, np.diag([-1.0, -1, 1, 1]))
        image.header["pixdim"][1:4] = (1.5, 1.5, 10)
        nibabel.save(image, directory / f"{directory.name}_{name}.nii.gz")

    directory.mkdir(parents=True)
    (directory / "Info.cfg").write_text(f"ED: {frames[0]}\nES: {frames[1]}\n")
    for frame in frames:
        image, mask = generate_case(f"{directory.name}{frame}", size=6, num_classes=3)
        save(f"frame{frame:02d}", image)
        save(f"frame{frame:02d}_gt", mask)
    save("4d", np.stack([image] * 3, axis=-1))


def write_paper_data(directory, split_name):
    """Write every patient of a paper's split, in the layout of its download."""
    for patient_ids in read_split_names(PAPER_SPLITS[split_name]):
        for patient_id in patient_ids:
            if split_name == "acdc-paper":
                write_acdc_patient(directory / patient_id)
            elif split_name == "la-paper":
                write_hdf5_case(directory / "2018LA_Seg_Training Set" / patient_id / "mri_norm2.h5")
            else:
                write_hdf5_case(directory / "data" / f"{patient_id}.h5")
