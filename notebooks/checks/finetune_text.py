assert test_accuracy > 0.8 > 2 * baseline, (test_accuracy, baseline)
assert not any("lora" in name for name in classify.model.state_dict())
assert classify.tokenizer.model_max_length == classify.model.config.max_position_embeddings
assert transformers.AutoTokenizer.from_pretrained("result/finetuned").backend_tokenizer.truncation is None

answers = classify(test.texts[:32], truncation=True, max_length=settings.max_tokens)
assert [each["label"] for each in answers] == [data.class_names[guess] for guess in guesses[:32]]
