from plancha.engine.adapters import LoRARequest

__all__ = ["LoRARequest"]
