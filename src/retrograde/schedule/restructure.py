def restructure(launch, seeds, covered, context):
    return [launch]
