"""Openings in Chainer's core for the step, and less time on the host. No result changes."""

from __future__ import annotations

from repairs.kinds import Repair

_CONFIG_ENTRY = """

def _entry(name):
    def read(config):
        local = config._local.__dict__
        return local[name] if name in local else getattr(config._global, name)
    return property(read)
"""

REPAIRS = (
    Repair(
        "The hooks below belong to a thread, as the rest of chainer.config does.",
        "chainer/__init__.py",
        r"global_config\._will_recompute = False\n",
        r"\g<0>global_config._initialize_hook = None\n"
        r"global_config._batch_norm_hook = None\n"
        r"global_config._scalar_hook = None\n",
    ),
    Repair(
        "Every replica would draw a lazy parameter's values for itself.",
        "chainer/variable.py",
        r"(?m)^(?=        device = self\._initial_device\n        assert device is not None\n)",
        "        hook = chainer.config._initialize_hook or Parameter._initialize\n"
        "        hook(self, shape)\n\n"
        "    def _initialize(self, shape):\n",
    ),
    Repair(
        "BatchNorm can use no statistics but those of its own input.",
        "chainer/links/normalization/batch_normalization.py",
        r"(?m)^(?=            avg_mean = self\.avg_mean\n)",
        "            hook = chainer.config._batch_norm_hook\n"
        "            ret = hook and hook(self, x, gamma, beta, decay)\n"
        "            if ret is not None:\n"
        "                return ret\n\n",
    ),
    Repair(
        "Gradients are handed over only when backward ends, too late to send them while it runs.",
        "chainer/_backprop.py",
        r"(?s)(def _backprop_to_all\(outputs, retain_grad, loss_scale)(\):.*"
        r"        del gx, in_grad  # to reduce memory usage\n)",
        r"\1, after_function=None\2"
        r"        if after_function is not None:\n"
        r"            after_function(func, grads)\n",
    ),
    Repair(
        "Inputs are checked at every step, which is a seventh of the host's time for ResNet-50.",
        "chainer/function_node.py",
        r"(?s)        (utils\._check_arrays_forward_compatible\(in_data, self\.label\)\n)(.*?)"
        r"        if configuration\.config\.type_check:\n",
        r"        checker = configuration.config.type_check\n"
        r"        if not callable(checker):\n"
        r"            \1\2"
        r"        is_known = callable(checker) and checker(self, in_data)\n"
        r"        if checker and not callable(checker):\n",
    ),
    Repair(
        "The same goes for the checks of layouts and of outputs.",
        "chainer/function_node.py",
        r"(?s)        (self\.check_layout_forward\(input_vars\)\n.*?)"
        r"if not (chainer\.is_arrays_compatible\(outputs\))",
        r"        if not is_known:\n            \1if not is_known and not \2",
    ),
    Repair(
        "A function's outputs are checked once more as they become variables.",
        "chainer/function_node.py",
        r"\[variable\.Variable\((?=\n +y, requires_grad=requires_grad, layout=layout)",
        "[variable.Variable._init_unchecked(",
    ),
    Repair(
        "ReLU's plain path converts a scalar at every call. This kernel also lets NaN pass.",
        "chainer/functions/activation/relu.py",
        r"(?s)(    _relu_grad2_kernel = .*)cuda\.cupy\.maximum\(x, 0, dtype=x\.dtype\)",
        r"    _relu_kernel = cuda.elementwise('T x', 'T y', 'y = x < (T)0 ? (T)0 : x', 'relu')\n"
        r"\1_relu_kernel(x)",
    ),
    Repair(
        "Each of a step's thousands of reads of chainer.config first raises an AttributeError.",
        "chainer/configuration.py",
        r"(?s)        return (getattr\(self\._global, name\)\n)(.*)",
        r"        value = \1"
        r"        setattr(LocalConfig, name, _entry(name))\n"
        r"        return value\n\2" + _CONFIG_ENTRY,
    ),
)
