def pytest_addoption(parser):
    parser.addoption("--accept", action="store_true", help="write the scheduler's present decisions to the pins")
