"""What the training examples share: flags, schedule, reports and the output folder."""

from chainer_mgpu._results.outputs import (
    find_data,
    find_weights,
    folder_of,
    read_settings,
    save_model,
)
from chainer_mgpu._results.trained import describe_model, evaluation_folder
from chainer_mgpu._runtime.files import make_folder, write_json
from chainer_mgpu._runtime.flag_types import path, real_number, whole_number
from chainer_mgpu.data.files.depth import add_pixel_range_flag
from chainer_mgpu.data.files.images import find_images
from chainer_mgpu.experiment.flags.command import ArgumentParser, main
from chainer_mgpu.experiment.flags.shared import (
    add_device_flags,
    add_image_flags,
    add_inference_flags,
    add_report_flags,
    add_training_flags,
    fill_defaults,
    find_devices,
    join_ranks,
    share_of_batch,
)
from chainer_mgpu.experiment.flags.user_code import (
    add_network_flag,
    add_transform_flag,
    load_function,
)
from chainer_mgpu.experiment.run import Run
from chainer_mgpu.experiment.schedule import Schedule
from chainer_mgpu.inference.batches import predict_files

__all__ = [
    "ArgumentParser",
    "Run",
    "Schedule",
    "add_device_flags",
    "add_image_flags",
    "add_inference_flags",
    "add_network_flag",
    "add_pixel_range_flag",
    "add_report_flags",
    "add_training_flags",
    "add_transform_flag",
    "describe_model",
    "evaluation_folder",
    "fill_defaults",
    "find_data",
    "find_devices",
    "find_images",
    "find_weights",
    "folder_of",
    "join_ranks",
    "load_function",
    "main",
    "make_folder",
    "path",
    "predict_files",
    "read_settings",
    "real_number",
    "save_model",
    "share_of_batch",
    "whole_number",
    "write_json",
]
