"""Telling a user's subclass of a loss or a penalty from the built-in class that it extends."""


def is_user_class(cls: type | None) -> bool:
    return cls is not None and not cls.__module__.startswith(("jaxreg.", "builtins"))


def defining_class(instance: object, method: str) -> type | None:
    return next((each for each in type(instance).__mro__ if method in vars(each)), None)


def is_overridden(instance: object, method: str) -> bool:
    """Whether the instance has this method from a class of the user's."""
    return is_user_class(type(instance)) and is_user_class(defining_class(instance, method))
