"""The runtimes of this worker. Helpers build and train their models on `latest`."""

import keras

import kit

latest = None


def set_up(name):
    global latest
    device = {"several": "auto", "one": "cpu"}[name]
    latest = kit.keras.setup(keras.backend.backend(), device=device, precision="fp32")
    return latest
