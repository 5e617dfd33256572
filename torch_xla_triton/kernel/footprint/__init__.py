"""Which bytes a range of a kernel's programs can touch, proved from its IR and its scalars.

See Note [Sharded launches] in launch/sharded/__init__.py.
"""
