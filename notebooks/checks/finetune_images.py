assert accuracy > 0.85, accuracy
assert accuracy > scratch_accuracy > 0.3, (accuracy, scratch_accuracy)
assert difference < 0.02, difference
timm.create_model(settings.model, num_classes=CLASSES, checkpoint_path="result/finetuned.pth")

# A second run finds the first one finished.
torch.testing.assert_close(trained(Pretrained, "Pretrained")[1], scores)
