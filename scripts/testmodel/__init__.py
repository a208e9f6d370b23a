"""The parts of train_test_model.py."""
