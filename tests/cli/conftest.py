from frameworks.conftest import module as module
from frameworks.conftest import source as source
