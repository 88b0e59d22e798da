"""The methods that turn a `Problem` into a `Solution`; `choice.py` picks among them."""
