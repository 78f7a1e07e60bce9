"""Checks that a stand-in has the same names and signatures as the installed SDK."""

import inspect
from functools import wraps


def stands_for(real):
    """Every public name of the class must be one of `real`'s, and every call must fit the real signature."""

    def conform(stand_in):
        for name, member in list(vars(stand_in).items()):
            if name.startswith("_"):
                continue
            original = getattr(real, name)
            is_method = callable(original) and not isinstance(inspect.getattr_static(real, name), property)
            if isinstance(member, staticmethod | Twin):
                assert is_method, f"{real.__name__}.{name} is not a method."
            if isinstance(member, staticmethod):
                setattr(stand_in, name, staticmethod(checked(original, member.__func__)))
            elif isinstance(member, Twin):
                assert hasattr(original, "aio"), f"{real.__name__}.{name} has no asynchronous twin."
                member.function = checked(original, member.function)
            elif inspect.isfunction(member):
                setattr(stand_in, name, checked(original, member))
            else:
                assert not is_method, f"{real.__name__}.{name} is a method."
        return stand_in

    return conform


def checked(original, function):
    signature = inspect.signature(original)

    @wraps(function)
    def call(*arguments, **options):
        signature.bind(*arguments, **options)
        return function(*arguments, **options)

    return call


class Twin:
    """A method that can also be awaited through `.aio`, as Modal's can."""

    def __init__(self, function):
        self.function = function

    def __get__(self, instance, owner):
        own = () if instance is None else (instance,)

        def blocking(*arguments, **options):
            return self.function(*own, *arguments, **options)

        async def aio(*arguments, **options):
            return blocking(*arguments, **options)

        blocking.aio = aio
        return blocking
