"""The core's torch side: it loads the model and runs steps on the device."""
