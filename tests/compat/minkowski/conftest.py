import pytest

from cvops.compat import is_stand_in


@pytest.fixture
def me(project):
    package = project.run("import MinkowskiEngine").MinkowskiEngine
    if not is_stand_in(package):
        pytest.skip("MinkowskiEngine is installed")
    return package
