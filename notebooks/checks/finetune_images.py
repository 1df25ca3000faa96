assert scores["pretrained"] > 0.85, scores
assert scores["pretrained"] > scores["from scratch"] > 0.3 > scores["baseline"], scores
assert tuple(names) == data.class_names
torch.testing.assert_close(answer, outputs["pretrained"][0], rtol=0, atol=0.02)
