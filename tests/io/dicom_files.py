"""Write small DICOM files with pydicom, in each of the layouts that scanners use."""

import numpy as np
from pydicom import Dataset, uid

AXIAL = [1, 0, 0, 0, 1, 0]
CORONAL = [1, 0, 0, 0, 0, -1]


def make_volume(seed=0, shape=(6, 5, 7)):
    return np.random.default_rng(seed).integers(0, 1000, shape).astype(np.uint16)


def make_item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def format_decimals(numbers, decimals=6):
    return [f"{number:.{decimals}f}" for number in numbers]


def write_instance(path, pixels, *, syntax=uid.ExplicitVRLittleEndian, photometric="MONOCHROME2", bits=None, **tags):
    """Write (y, x) or (frames, y, x) `pixels`. `tags` are DICOM keywords."""
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": "1.2.3.4",
        "SeriesNumber": 2,
        "Modality": "CT",
        "PatientID": "P1",
    }
    dataset = make_item(**defaults | tags)
    dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize, generate_instance_uid=False)
    if syntax.is_compressed:
        dataset.compress(syntax, generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_slices(directory, volume, *, offsets=None, name="IM{:03d}", **tags):
    """Write one axial file for each slice, at `offsets` along z (default: 2 mm apart), and return the paths."""
    offsets = 2 * np.arange(len(volume)) if offsets is None else offsets
    paths = [directory / name.format(index) for index in range(len(volume))]
    for path, pixels, offset in zip(paths, volume, offsets, strict=True):
        geometry = {"ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1]}
        write_instance(path, pixels, ImagePositionPatient=format_decimals([0, 0, offset]), **geometry | tags)
    return paths


def write_enhanced(path, volume, frame_tags=None, **tags):
    """Write one enhanced file. `frame_tags` has the tags of each frame, under their single-frame keywords."""
    sequences = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
        "FrameContentSequence": ["TemporalPositionIndex"],
        "CTImageFrameTypeSequence": ["FrameType"],
    }
    frame_tags = frame_tags or [{"ImagePositionPatient": [0, 0, 2 * index]} for index in range(len(volume))]
    frame_tags = [{"ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1]} | values for values in frame_tags]
    shared_group = Dataset()
    frame_groups = [Dataset() for _ in frame_tags]
    for sequence, keywords in sequences.items():
        items = [{key: values[key] for key in keywords if key in values} for values in frame_tags]
        if all(item == items[0] for item in items):
            setattr(shared_group, sequence, [make_item(**items[0])])
        else:
            for group, item in zip(frame_groups, items, strict=True):
                setattr(group, sequence, [make_item(**item)])
    groups = {"SharedFunctionalGroupsSequence": [shared_group], "PerFrameFunctionalGroupsSequence": frame_groups}
    write_instance(path, volume, SOPClassUID=uid.EnhancedCTImageStorage, **groups | tags)
