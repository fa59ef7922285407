// The part of tempra.h that the example uses.
using System.Runtime.InteropServices;

static unsafe partial class Tempra
{
    const string Library = "tempra_model_nine";
    public const int Float32 = 1;

    public struct Error
    {
        public int Status;
        public fixed byte Message[1020];
    }

    [StructLayout(LayoutKind.Sequential)]
    public struct View
    {
        public void* Data;
        public int Type, Rank;
        public long* Shape;
        public long Bytes;
    }

    [StructLayout(LayoutKind.Sequential)]
    public struct Summary
    {
        public nint EngineName;
        public long ProfileIndex, IoTensorCount, LayerCount, OptimizationProfileCount;
        public long AuxiliaryStreamCount, DeviceMemorySize, DeviceMemorySizeV2;
        public long ProfileDeviceMemorySize, ProfileDeviceMemorySizeV2, StreamableWeightsSize;
        public long WeightStreamingBudgetV2, WeightStreamingAutomaticBudget;
        public long WeightStreamingScratchMemorySize, TotalWeightsSize, StrippedWeightsSize;
        public long CopiedTensorCount, CopiedProfileTensorValueCount, DiagnosticCount;
        public byte IsRefittable, CopiedTensorCountMatches, PointerFreeCopiedSummary;
        public byte CanPromoteRuntimeProof, CanDeleteDeferredRecord;

        public override readonly string ToString() =>
            $"{Marshal.PtrToStringUTF8(EngineName)} profile={ProfileIndex}" +
            $" io={IoTensorCount}/{CopiedTensorCount} layers={LayerCount}" +
            $" profiles={OptimizationProfileCount} memory={DeviceMemorySizeV2}" +
            $" profileMemory={ProfileDeviceMemorySizeV2}" +
            $" profileTensorValues={CopiedProfileTensorValueCount} diagnostics={DiagnosticCount}" +
            $" RuntimeProof={CanPromoteRuntimeProof != 0}";
    }

    public static void Check(int status, Error* error)
    {
        if (status != 0)
            throw new InvalidOperationException(Marshal.PtrToStringUTF8((nint)error->Message));
    }

    [LibraryImport(Library)]
    public static partial nint tempra_model_nine();

    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    public static partial int tempra_open(
        nint model, string weights, nint options, out nint engine, Error* error);

    [LibraryImport(Library)]
    public static partial void tempra_close(nint engine);

    [LibraryImport(Library)]
    public static partial int tempra_summarize(
        nint engine, int profile, out Summary summary, Error* error);

    [LibraryImport(Library, StringMarshalling = StringMarshalling.Utf8)]
    public static partial int tempra_find_output(
        nint engine, string name, out int index, Error* error);

    [LibraryImport(Library)]
    public static partial int tempra_create_context(nint engine, out nint context, Error* error);

    [LibraryImport(Library)]
    public static partial void tempra_destroy_context(nint context);

    [LibraryImport(Library)]
    public static partial int tempra_set_input(
        nint context, int index, int type, void* data, ReadOnlySpan<long> shape, int rank,
        Error* error);

    [LibraryImport(Library)]
    public static partial int tempra_run(nint context, Error* error);

    [LibraryImport(Library)]
    public static partial int tempra_get_output(
        nint context, int index, out View view, Error* error);
}
