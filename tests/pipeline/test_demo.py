def test_the_demo_runs_the_whole_pipeline(kernelrank):
    result = kernelrank.json("demo", "--device", "cpu", "--layers", 60, "--store", "kept")
    assert (result["problems"], result["dispatched"]) == (60, 12)
    assert result["instances_picked"] > 1
    assert 0 <= result["regret"]["mean"] < 0.25
    judged = kernelrank.json("evaluate", result["model"], "--revision", result["revision"], "--store", "kept")
    assert judged["problems"] == 12
    assert abs(judged["regret"]["mean"] - result["regret"]["mean"]) < 1e-6
