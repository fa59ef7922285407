// Run the nine-output model from C#, and print its deployment summary. From examples/native:
//
//     python export_nine_outputs.py && cmake -B build && cmake --build build
//     LD_LIBRARY_PATH=build/nine dotnet run --project dotnet -- nine/weights.bin
using static Tempra;

unsafe
{
    Error error;
    nint engine = 0, context = 0;
    try
    {
        string weights = args.Length > 0 ? args[0] : "nine/weights.bin";
        Check(tempra_open(tempra_model_nine(), weights, 0, out engine, &error), &error);
        Check(tempra_summarize(engine, 0, out Summary summary, &error), &error);
        Console.WriteLine(summary);

        Check(tempra_create_context(engine, out context, &error), &error);
        float[] features = [.. Enumerable.Range(0, 2 * 16).Select(n => MathF.Sin(n * n))];
        fixed (float* data = features) // The context reads this address during the run.
        {
            Check(tempra_set_input(context, 0, Float32, data, [2, 16], 2, &error), &error);
            Check(tempra_run(context, &error), &error);
        }
        Check(tempra_find_output(engine, "best", out int index, &error), &error);
        Check(tempra_get_output(context, index, out View output, &error), &error);
        var best = new ReadOnlySpan<long>(output.Data, (int)output.Shape[0]);
        Console.WriteLine($"best = {string.Join(' ', best.ToArray())}");
    }
    finally
    {
        tempra_destroy_context(context);
        tempra_close(engine);
    }
}
