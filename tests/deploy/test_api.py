import pkgutil

import pytest

from skdeploy import boards, deploy


@pytest.mark.parametrize("package", [boards, deploy])
def test_each_public_name_loads_and_no_module_can_hide_it(package):
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & {
        *package.__all__
    }
