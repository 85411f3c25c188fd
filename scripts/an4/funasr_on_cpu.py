"""funasr-train-ds, with its arguments, for a machine without a GPU. Only the trainer's device is changed."""

from funasr.bin import train_ds

if __name__ == "__main__":
    # The program sets the device to the local rank, which PyTorch takes for a GPU's number.
    train_ds.Trainer.device = property(lambda _: "cpu", lambda _, __: None)
    train_ds.main_hydra()
